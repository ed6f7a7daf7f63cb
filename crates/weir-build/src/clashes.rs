//! Renames the client methods that tonic's generator would define twice.

use quote::format_ident;
use syn::{ImplItem, ImplItemFn, Item};

/// Whether this method of a tonic client makes a call, unlike `new` or `send_compressed`.
pub(crate) fn is_rpc(method: &ImplItemFn) -> bool {
    method.sig.asyncness.is_some() && method.sig.receiver().is_some()
}

/// Gives a client's RPC a trailing underscore if it has the name of one of the client's own
/// functions, as `New` does. The server's trait has no such clash, and keeps the name.
pub(crate) fn rename_rpcs(stubs: &mut syn::File) {
    for item in &mut stubs.items {
        let Item::Mod(module) = item else { continue };
        let items = module.content.iter_mut().flat_map(|(_, items)| items);
        let (rpcs, own): (Vec<_>, Vec<_>) = items
            .filter_map(|item| if let Item::Impl(block) = item { Some(block) } else { None })
            .flat_map(|block| &mut block.items)
            .filter_map(|item| if let ImplItem::Fn(method) = item { Some(method) } else { None })
            .partition(|method| is_rpc(method));
        for rpc in rpcs {
            if own.iter().any(|function| function.sig.ident == rpc.sig.ident) {
                rpc.sig.ident = format_ident!("{}_", rpc.sig.ident);
            }
        }
    }
}

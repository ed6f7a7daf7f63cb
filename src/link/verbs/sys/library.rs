//! Loads libibverbs when it is first needed, so that a binary starts where it is absent.

use std::ffi::{c_char, c_int, c_uint, c_void};
use std::sync::OnceLock;

use crate::link::verbs::VerbsError;
use crate::link::verbs::bindings::*;

const FILE_NAME: &str = "libibverbs.so.1";

macro_rules! functions {
    ($(fn $name:ident($($argument:ty),*) $(-> $result:ty)?;)*) => {
        /// The library's exported functions.
        #[derive(Debug)]
        pub(super) struct Library {
            $(pub(super) $name: unsafe extern "C" fn($($argument),*) $(-> $result)?,)*
            /// Only recent releases have it.
            pub(super) ibv_query_port_speed:
                Option<unsafe extern "C" fn(*mut ibv_context, u32, *mut u64) -> c_int>,
            _loaded: libloading::Library,
        }

        impl Library {
            fn load(file_name: &str) -> Result<Self, libloading::Error> {
                // SAFETY: the library's initialisers ask nothing of the process. Each signature is
                // that of the symbol's default version, which is the one that `dlsym` finds; the
                // IBVERBS_1.0 versions, with other layouts, are hidden from it. The pointers live
                // beside the handle that keeps them valid.
                unsafe {
                    let loaded = libloading::Library::new(file_name)?;
                    Ok(Self {
                        $($name: *loaded.get(concat!(stringify!($name), "\0").as_bytes())?,)*
                        ibv_query_port_speed: loaded.get(b"ibv_query_port_speed\0").ok().map(|it| *it),
                        _loaded: loaded,
                    })
                }
            }
        }
    };
}

functions! {
    fn ibv_get_device_list(*mut c_int) -> *mut *mut ibv_device;
    fn ibv_free_device_list(*mut *mut ibv_device);
    fn ibv_get_device_name(*mut ibv_device) -> *const c_char;
    fn ibv_open_device(*mut ibv_device) -> *mut ibv_context;
    fn ibv_close_device(*mut ibv_context) -> c_int;
    fn ibv_query_device(*mut ibv_context, *mut ibv_device_attr) -> c_int;
    // The header hides this behind a macro. The export fills an older, shorter form of the
    // structure, which has every field that is read here.
    fn ibv_query_port(*mut ibv_context, u8, *mut ibv_port_attr) -> c_int;
    fn _ibv_query_gid_table(*mut ibv_context, *mut ibv_gid_entry, usize, u32, usize) -> isize;
    fn ibv_query_pkey(*mut ibv_context, u8, c_int, *mut u16) -> c_int;
    fn ibv_get_async_event(*mut ibv_context, *mut ibv_async_event) -> c_int;
    fn ibv_ack_async_event(*mut ibv_async_event);

    fn ibv_alloc_pd(*mut ibv_context) -> *mut ibv_pd;
    fn ibv_dealloc_pd(*mut ibv_pd) -> c_int;
    // This is where the header's `ibv_reg_mr` goes when it has optional access flags.
    fn ibv_reg_mr_iova2(*mut ibv_pd, *mut c_void, usize, u64, c_uint) -> *mut ibv_mr;
    fn ibv_dereg_mr(*mut ibv_mr) -> c_int;

    fn ibv_create_comp_channel(*mut ibv_context) -> *mut ibv_comp_channel;
    fn ibv_destroy_comp_channel(*mut ibv_comp_channel) -> c_int;
    fn ibv_create_cq(*mut ibv_context, c_int, *mut c_void, *mut ibv_comp_channel, c_int)
        -> *mut ibv_cq;
    fn ibv_destroy_cq(*mut ibv_cq) -> c_int;
    fn ibv_get_cq_event(*mut ibv_comp_channel, *mut *mut ibv_cq, *mut *mut c_void) -> c_int;
    fn ibv_ack_cq_events(*mut ibv_cq, c_uint);

    fn ibv_create_srq(*mut ibv_pd, *mut ibv_srq_init_attr) -> *mut ibv_srq;
    fn ibv_destroy_srq(*mut ibv_srq) -> c_int;
    fn ibv_create_qp(*mut ibv_pd, *mut ibv_qp_init_attr) -> *mut ibv_qp;
    fn ibv_modify_qp(*mut ibv_qp, *mut ibv_qp_attr, c_int) -> c_int;
    fn ibv_destroy_qp(*mut ibv_qp) -> c_int;
}

impl Library {
    /// The process's one copy. It is never unloaded, because its drivers cannot be. A failure to load
    /// it is not remembered, since its cause may pass.
    pub(super) fn get() -> Result<&'static Self, VerbsError> {
        static LIBRARY: OnceLock<Library> = OnceLock::new();
        if let Some(library) = LIBRARY.get() {
            return Ok(library);
        }
        let loaded = Self::load(FILE_NAME).map_err(|it| VerbsError::NoLibrary(it.to_string()))?;
        Ok(LIBRARY.get_or_init(|| loaded))
    }
}

//! The requests that tests give the puppet.

use futures::channel::mpsc::{self, UnboundedReceiver, UnboundedSender};
use tonic::{Code, Request};
use weir_tests::payload;
use weir_tests::pb::{Failure, Order, Then};

/// Sends a payload, and has it back.
pub(crate) fn echo(size: usize) -> Order {
    Order { payload: payload(size), ..Order::default() }
}

/// Asks for replies of these sizes.
pub(crate) fn fetch(sizes: &[usize]) -> Order {
    Order { reply_sizes: sizes.iter().map(|&size| size as u32).collect(), ..Order::default() }
}

pub(crate) fn tagged(tag: &str, order: Order) -> Order {
    Order { tag: tag.into(), ..order }
}

/// Keeps the handler waiting until the tag is released. A stream gives one reply first.
pub(crate) fn wait(tag: &str) -> Order {
    Order { then: Then::Wait.into(), ..tagged(tag, echo(8)) }
}

/// Like [`wait`], but the handler blocks its thread.
pub(crate) fn block(tag: &str) -> Order {
    Order { then: Then::Block.into(), ..wait(tag) }
}

/// Asks for a stream of replies that never ends.
pub(crate) fn endless(tag: &str, size: usize) -> Order {
    Order { then: Then::Repeat.into(), ..tagged(tag, fetch(&[size])) }
}

pub(crate) fn fail(code: Code, message: &str) -> Order {
    let failure = Failure { code: code.into(), message: message.into(), ..Failure::default() };
    Order { failure: Some(failure), ..Order::default() }
}

/// A request stream that starts with `first`, and stays open for as long as its sender lives.
pub(crate) fn open_stream(
    first: impl IntoIterator<Item = Order>,
) -> (UnboundedSender<Order>, UnboundedReceiver<Order>) {
    let (sender, stream) = mpsc::unbounded();
    first.into_iter().for_each(|order| sender.unbounded_send(order).unwrap());
    (sender, stream)
}

pub(crate) fn with_metadata<T>(message: T, entries: &[(&'static str, &str)]) -> Request<T> {
    let mut request = Request::new(message);
    for &(key, value) in entries {
        request.metadata_mut().append(key, value.parse().unwrap());
    }
    request
}

//! How batches are cut, joined and limited.

use bytes::Bytes;

use super::fabric::*;
use crate::protocol::batch::JOINED_BYTES;
use crate::protocol::window::STREAM_WINDOW;
use crate::protocol::*;

const CLIENT: usize = 1;

/// A stream's keys at the client and the server.
fn stream(setup: &Setup) -> (Fabric, CallKey, CallKey) {
    let mut fabric = Fabric::new(setup);
    let call = fabric.call(CLIENT, Item::empty(Label::NOTHING), None);
    fabric.settle();
    let served = fabric.accept().unwrap();
    (fabric, call, served)
}

fn messages(count: usize, size: usize) -> Vec<Bytes> {
    (0..count).map(|seed| pattern(seed, size)).collect()
}

#[test]
fn a_long_batch_fills_its_packets_and_is_read_in_few_pieces() {
    for (size, is_eager) in [0, 16, 1000, 4096, MAX_BATCHED_BYTES]
        .into_iter()
        .flat_map(|size| [(size, false), (size, true)])
    {
        let (mut fabric, call, served) = stream(&Setup::default());
        let sent = messages(MAX_BATCH_BYTES / (size + PREFIX_BYTES), size);
        let before = fabric.at(CLIENT).counters().packets_sent;
        fabric.is_eager = is_eager;
        fabric.write(CLIENT, call, batch(sent.clone(), true));
        fabric.settle();
        assert!(fabric.at(CLIENT).counters().packets_sent - before <= 17, "{size}");
        assert_eq!(fabric.at(SERVER).counters().lent_slots[1], 0);
        assert_eq!(fabric.nodes[SERVER].woken, [Event::Readable(served)]);

        let mut pieces = Vec::new();
        while let Ok(Read::Item(item)) = fabric.at(SERVER).read(served, 0) {
            assert!(item.bytes.len() <= JOINED_BYTES);
            assert_eq!(item.label, Label::BATCH.ending(!fabric.at(SERVER).has_unread(served)));
            pieces.push(messages_of(&item));
        }
        assert!(pieces.len() <= 3 && pieces.concat() == sent, "{size}");
        assert_eq!(fabric.at(SERVER).counters().buffered_bytes, 0);
    }
}

#[test]
fn a_batch_costs_the_window_exactly_its_bytes() {
    let (mut fabric, call, served) = stream(&Setup::default());
    let mut written = 0;
    while fabric.at(CLIENT).writable(call) == Writable::Yes {
        fabric.write(CLIENT, call, batch(messages(8, 1024 - PREFIX_BYTES), false));
        written += 8 << 10;
        fabric.settle();
    }
    assert_eq!(written, STREAM_WINDOW);
    while let Ok(Read::Item(_)) = fabric.at(SERVER).read(served, 0) {}
    fabric.settle();
    assert_eq!(fabric.at(CLIENT).writable(call), Writable::Yes);
}

#[test]
fn a_buffer_is_used_again_once_its_reader_has_dropped_it() {
    let (mut fabric, call, served) = stream(&Setup::default());
    let mut next = || {
        fabric.write(CLIENT, call, batch(messages(10, 1000), false));
        fabric.settle();
        fabric.fetch(SERVER, served).unwrap().bytes
    };
    let (kept, dropped) = (next(), next().as_ptr());
    assert_ne!(kept.as_ptr(), dropped);
    let _takes_freed_memory = Vec::<u8>::with_capacity(JOINED_BYTES);
    assert_eq!(next().as_ptr(), dropped);
}

#[test]
fn the_limit_on_messages_applies_to_each_in_a_batch() {
    let mut setup = Setup::default();
    setup.limits.overload.message_bytes = 100;
    let (mut fabric, call, served) = stream(&setup);
    fabric.write(CLIENT, call, batch(messages(20, 100), false));
    assert_eq!(messages_of(&fabric.fetch(SERVER, served).unwrap()).len(), 20);
    fabric.write(CLIENT, call, batch([pattern(0, 1), pattern(0, 101), pattern(0, 1)], false));
    let error = fabric.fetch(SERVER, served).unwrap_err();
    assert_eq!(error.cause, Cause::Reset(ResetCause::MessageTooLarge));
}

//! Takes a borrowed item from the request for its loan to the release of that. Each function is given
//! the time, and the progress timeout.

use std::task::Poll;
use std::time::Duration;

use super::borrower::Fetch;
use super::calls::Calls;
use super::connections::Connections;
use super::error::{CloseReason, Violation};
use super::event::TransferKey;
use super::io::Wire;
use super::item::ItemKind;
use super::transfer::Passage;
use super::wire::{Control, LoanSlot, Terms};
use crate::units::{ConnectionId, Time};

/// Releases the loans of cancelled calls, asks for new ones, and starts the granted reads.
pub(super) fn borrow(
    (now, timeout): (Time, Duration),
    id: ConnectionId,
    calls: &mut Calls,
    connections: &mut Connections,
    wire: &mut dyn Wire,
) {
    let Some(borrower) = &mut connections[id].borrower else { return };
    if borrower.forget_cancelled(&calls.reassembly) {
        LoanSlot::all().for_each(|slot| release_if_done(id, slot, calls, connections));
    }
    let (due, connection) = (now + timeout, &mut connections[id]);
    while let Some(borrower) = &mut connection.borrower {
        let prepare = |kind, size, can_wait| match wire.lending() {
            None => Poll::Ready(None),
            Some(link) if kind == ItemKind::Attachment => link.prepare(id, size, can_wait),
            Some(link) => link.prepare_for_message(id, size),
        };
        match borrower.fetch_next(due, &calls.reassembly, prepare) {
            Some(Fetch::Borrow(request)) => connection.push_control(request),
            Some(Fetch::InChunks(key)) => fetch_in_chunks(calls, key),
            None => {
                return wire.lending().into_iter().for_each(|it| borrower.start_reads(id, it));
            }
        }
    }
}

/// The peer has answered a request for a loan, with no `terms` if it refuses.
pub(super) fn handle_loan(
    (now, timeout): (Time, Duration),
    id: ConnectionId,
    calls: &mut Calls,
    connections: &mut Connections,
    (slot, terms): (LoanSlot, Option<Terms>),
) -> Result<(), Violation> {
    let borrower = connections[id].borrower.get_or_insert_default();
    let key = borrower.on_loan(now, slot, terms, timeout)?;
    if terms.is_none() {
        fetch_in_chunks(calls, key);
    } else if calls.reassembly.get(key).is_some() {
        calls.reassembly.fetch_by(key, Passage::Reads(slot));
    }
    release_if_done(id, slot, calls, connections);
    Ok(())
}

/// Gives back the loans that are taking too long. Fails if either end's peer sits on one.
pub(super) fn review_loans(
    (now, timeout): (Time, Duration),
    id: ConnectionId,
    calls: &mut Calls,
    connections: &mut Connections,
) -> Result<(), CloseReason> {
    match &connections[id].lender {
        Some(lender) if lender.is_overdue(now, timeout) => {
            return Err(CloseReason::Stalled("a loan"));
        }
        Some(lender) if lender.has_work() => _ = connections.touch(id),
        _ => {}
    }
    let Some(borrower) = &mut connections[id].borrower else { return Ok(()) };
    if borrower.is_overdue(now, timeout) {
        return Err(CloseReason::Stalled("an attachment"));
    }
    borrower.expire(now, &mut calls.reassembly);
    LoanSlot::all().for_each(|slot| release_if_done(id, slot, calls, connections));
    Ok(())
}

/// Has an item that cannot be read from a loan come as chunks, if it is still wanted.
fn fetch_in_chunks(calls: &mut Calls, key: TransferKey) {
    if let Some(transfer) = calls.reassembly.get(key) {
        calls.attachments.copied += u64::from(transfer.kind == ItemKind::Attachment);
        calls.reassembly.fetch_by(key, Passage::Chunks);
    }
}

/// Releases a loan once no read of it is unfinished, and no more are to come.
pub(super) fn release_if_done(
    id: ConnectionId,
    slot: LoanSlot,
    calls: &mut Calls,
    connections: &mut Connections,
) {
    let Some(borrower) = &mut connections[id].borrower else { return };
    let Some((key, bytes)) = borrower.end_if_done(slot, &calls.reassembly) else { return };
    // This precedes the call's end, so that its lender has done with it before its slot is reused.
    connections.send_control(id, Control::Release { slot, was_read: bytes.is_some() });
    let Some(bytes) = bytes else { return fetch_in_chunks(calls, key) };
    let kind = calls.reassembly.get(key).map(|transfer| transfer.kind);
    calls.attachments.direct += u64::from(kind == Some(ItemKind::Attachment));
    calls.reassembly.land(key, bytes);
    calls.on_whole(connections, key).expect("only a batch can be malformed, and none is lent");
}

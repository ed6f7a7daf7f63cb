//! One connection's turn to send: its close, its loans, its short packets and then its chunks.

use super::borrowing::borrow;
use super::bulk_sender::BulkSender;
use super::calls::Calls;
use super::connection::Phase;
use super::connections::Connections;
use super::error::CloseReason;
use super::event::{Event, Role};
use super::grantor::Grantor;
use super::io::Wire;
use super::limits::Limits;
use super::short_sender::ShortSender;
use crate::units::{ConnectionId, Time};

pub(super) const SHUTTING_DOWN: CloseReason = CloseReason::Done("the server is shutting down");

/// Returns whether the connection's turn ended with chunks still ready to go.
#[inline]
pub(super) fn take_turn(
    now: Time,
    id: ConnectionId,
    (calls, connections, grantor): (&mut Calls, &mut Connections, &mut Grantor),
    limits: &Limits,
    wire: &mut dyn Wire,
) -> bool {
    let connection = &connections[id];
    if let (Phase::Draining, Role::Client, 0) =
        (connection.phase(), connection.role(), connection.live_calls)
    {
        calls.close(connections, id, SHUTTING_DOWN);
    }
    if connections[id].close_reason().is_some() {
        let reason = connections[id].finish_closing(now, wire);
        calls.events.extend(reason.map(|reason| Event::Closed(id, reason)));
        return false;
    }
    if connections[id].has_loan_work() {
        BulkSender::new(now, calls, connections, wire).lend(id, limits.progress_timeout);
        borrow((now, limits.progress_timeout), id, calls, connections, wire);
        grantor.watch(id);
    }
    ShortSender::new(now, calls, connections, wire).send_packets(id);
    if connections[id].held_grants.is_empty() {
        return false;
    }
    let has_more = BulkSender::new(now, calls, connections, wire).send_chunks(id);
    // The pacer may have asked for a report, and a finished reply may have freed a call slot.
    ShortSender::new(now, calls, connections, wire).send_packets(id);
    has_more
}

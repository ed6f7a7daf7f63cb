//! What the protocol's owner does with a call.

use std::num::NonZeroU128;
use std::time::Duration;

use bytes::Bytes;

use super::Protocol;
use crate::protocol::deadline::Deadlines;
use crate::protocol::error::{CallError, ResetCause};
use crate::protocol::event::{CallKey, Role, Writable};
use crate::protocol::half_close::{self, Leaving};
use crate::protocol::io::Wire;
use crate::protocol::item::{ItemRef, Read};
use crate::protocol::method::MethodName;
use crate::protocol::reader;
use crate::protocol::short_sender::ShortSender;
use crate::protocol::timing::{ServerSpan, Split};
use crate::units::{ConnectionId, Time};

impl Protocol {
    /// Starts a call on a connection that accepts calls, and writes its first `items`, of which
    /// there must be some. The caller holds the call.
    #[inline]
    pub(crate) fn start_call(
        &mut self,
        now: Time,
        id: ConnectionId,
        method: &MethodName,
        deadlines: impl Into<Deadlines>,
        items: &[ItemRef<'_>],
        wire: &mut impl Wire,
    ) -> CallKey {
        assert!(!items.is_empty());
        debug_assert!(self.accepts_calls(id));
        let key = self.calls.start(&mut self.connections, id, deadlines.into());
        ShortSender::new(now, &mut self.calls, &mut self.connections, wire).write(
            key,
            Some(method),
            items,
        );
        key
    }

    /// Sends items, or drops them if nobody would read them. Those that fit in one packet together
    /// go in one. Full packets go to `wire` at once, and the next `transmit` flushes them.
    #[inline]
    pub(crate) fn write(
        &mut self,
        now: Time,
        key: CallKey,
        items: &[ItemRef<'_>],
        wire: &mut impl Wire,
    ) {
        let Self { calls, connections, .. } = self;
        if !calls.table[key].halves.has_reader
            || half_close::before_reply(calls, connections, key, items)
        {
            ShortSender::new(now, calls, connections, wire).write(key, None, items);
        }
    }

    /// Whether one message or one batch may be written. A head, a tail and the first always may.
    #[inline]
    pub(crate) fn writable(&self, key: CallKey) -> Writable {
        let outbox = &self.calls.table[key].outbox;
        match outbox.writable() {
            Writable::Yes if outbox.len() > 0 && self.calls.is_crowded(&self.connections, key) => {
                Writable::NotYet
            }
            writable => writable,
        }
    }

    /// Returns whether a server's handler must wait to start, for its client to fetch other replies.
    /// `Event::Resumed` or `Event::Failed` then says when to ask again.
    #[inline]
    pub(crate) fn defer(&mut self, now: Time, key: CallKey) -> bool {
        self.calls.overload.has_reply_backlog() && self.calls.defer(&mut self.connections, now, key)
    }

    /// Items that have been written and have yet to leave. `Event::Writable` follows when a large
    /// one has, and when the last small one has.
    pub(crate) fn unsent_items(&self, key: CallKey) -> usize {
        self.calls.table[key].outbox.len()
    }

    /// Whether the call's connection has gathered enough writes to be worth transmitting.
    #[inline]
    pub(crate) fn has_full_batch(&self, key: CallKey) -> bool {
        let connection = self.connections.get(self.calls.table[key].connection);
        connection.is_some_and(|connection| connection.writes() >= self.geometry.batch_frames)
    }

    /// Takes the call's next item, if that is an inline head that no attachments follow.
    #[inline(always)]
    pub(crate) fn take_head(&mut self, key: CallKey) -> Option<Bytes> {
        reader::take_head(&mut self.calls, &mut self.connections, key)
    }

    /// Takes the call's next item. If that is a large one of at most `fetch_limit` bytes that is
    /// not all here, it is fetched.
    #[inline(always)]
    pub(crate) fn read(&mut self, key: CallKey, fetch_limit: usize) -> Result<Read, CallError> {
        reader::read(&mut self.calls, &mut self.connections, key, fetch_limit)
    }

    /// Takes what has come of the next message, which from now on is kept in pieces, as later ones
    /// are. `read` gives its last.
    pub(crate) fn take_piece(&mut self, key: CallKey) -> Option<Bytes> {
        let transfer = self.calls.table[key].inbox.read_in_pieces()?;
        self.calls.reassembly.get_mut(transfer)?.take_piece()
    }

    /// Whether the peer has read so much of what was written that it cannot refuse the call.
    pub(crate) fn is_being_read(&self, key: CallKey) -> bool {
        self.calls.table[key].outbox.is_being_read()
    }

    /// Whether items are queued for the reader.
    #[inline]
    pub(crate) fn has_unread(&self, key: CallKey) -> bool {
        !self.calls.table[key].inbox.is_empty()
    }

    /// Whether a client's `read` would find nothing.
    #[inline]
    pub(crate) fn is_unanswered(&self, key: CallKey) -> bool {
        !self.has_unread(key) && !self.calls.table[key].is_over()
    }

    /// Whether this end is the call's server.
    pub(crate) fn is_replying(&self, key: CallKey) -> bool {
        self.calls.table[key].role == Role::Server
    }

    /// None once the call is over.
    #[inline]
    pub(crate) fn connection_of(&self, key: CallKey) -> Option<ConnectionId> {
        Some(&self.calls.table[key]).filter(|call| !call.is_over()).map(|call| call.connection)
    }

    #[inline]
    pub(crate) fn failure(&self, key: CallKey) -> Option<&CallError> {
        self.calls.table[key].failure()
    }

    /// Whether the call is over, and its reader will not come to a clean end.
    #[cfg(feature = "grpc")]
    pub(crate) fn is_cut(&self, key: CallKey) -> bool {
        self.calls.table[key].is_over() && !self.calls.table[key].inbox.is_whole()
    }

    #[inline]
    pub(crate) fn deadlines(&self, key: CallKey) -> Deadlines {
        self.calls.table[key].deadlines
    }

    /// Brings the call's deadlines forward to `limits`, where those are earlier.
    pub(crate) fn limit_deadlines(&mut self, key: CallKey, limits: Deadlines) {
        self.calls.limit_deadlines(key, limits);
    }

    /// Gives the call up and tells the peer, unless it is over.
    pub(crate) fn reset(&mut self, key: CallKey, cause: ResetCause) {
        self.calls.reset(&mut self.connections, key, cause);
    }

    /// Cancels the call, unless all that is left to do is to deliver its reply.
    pub(crate) fn abandon(&mut self, key: CallKey) {
        self.calls.abandon(&mut self.connections, key);
    }

    /// A client has done with the reply before its end.
    pub(crate) fn leave(&mut self, key: CallKey, how: Leaving) {
        half_close::leave(&mut self.calls, &mut self.connections, key, how);
    }

    /// The holder that `hold` has added has done with the request before its end.
    pub(crate) fn stop_reading(&mut self, key: CallKey) {
        half_close::stop_reading(&mut self.calls, &mut self.connections, key);
    }

    /// Adds a holder for the request, who must `release` the call.
    pub(crate) fn hold(&mut self, key: CallKey) {
        self.calls.table[key].split();
    }

    /// Lets go of a call, which its last holder abandons. Returns whether this was the last.
    #[inline]
    pub(crate) fn release(&mut self, key: CallKey) -> bool {
        self.calls.release(&mut self.connections, key)
    }

    /// Whether anything is known of the call's time beyond its length.
    #[inline]
    pub(crate) fn is_timed(&self, key: CallKey) -> bool {
        self.calls.table[key].timing.is_noted()
    }

    /// The call's writer has to wait.
    pub(crate) fn note_held(&mut self, now: Time, key: CallKey) {
        self.calls.table[key].timing.set_held(now, true);
    }

    /// Says whether the call's reader is waiting for a large item. The clock is read only if that
    /// is news at a server.
    #[inline]
    pub(crate) fn note_fetching(&mut self, key: CallKey, waits: bool, now: impl FnOnce() -> Time) {
        let call = &mut self.calls.table[key];
        call.timing.set_fetching(waits && call.role == Role::Server, now);
    }

    pub(crate) fn note_trace(&mut self, key: CallKey, id: NonZeroU128) {
        self.calls.table[key].timing.set_trace(id);
    }

    /// Settles a server's part of a call, once. If that comes before the reply's last item has
    /// entered a packet, the client is told.
    pub(crate) fn note_span(&mut self, now: Time, key: CallKey, span: ServerSpan) {
        self.calls.table[key].timing.set_span(now, span);
    }

    /// Divides the time of a call that has taken `latency` until `now`.
    pub(crate) fn split(&self, now: Time, key: CallKey, latency: Duration) -> Split {
        let call = &self.calls.table[key];
        let is_complete = call.is_over() && call.failure.is_none();
        call.timing.split(now, latency, call.role == Role::Client, is_complete, call.connection)
    }
}

//! Sends a call, and sends it again if its connection fails before the reply begins and that is safe.

use std::future::poll_fn;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::Instant;
use tonic::Status;

use super::destination::as_cause;
use super::inbound::Inbound;
use super::outgoing::OutgoingRequest;
use super::servers::{Picked, Servers};
use super::status;
use super::upload::{Recall, Upload};
use crate::connect::Patience;
use crate::protocol::{CallError, Cause, MethodName, ResetCause, Role};
use crate::worker::{Call, NewCall};

/// An idempotent call's only reply is awaited whole if it is no larger than this, so that a
/// failure in the middle of it can be retried. Such a message is fetched unasked in any case.
const WHOLE_REPLY_BYTES: usize = 4 << 20;
/// Connections that may close between opening and the call's start.
const MAX_CONNECTIONS: usize = 4;

/// A client's call until its reply begins, with what it takes to make it again.
pub(super) struct Attempt<'a> {
    servers: &'a Servers,
    method: &'a MethodName,
    request: &'a OutgoingRequest,
    rest: Rest,
    /// Where the call has been sent, if it has.
    server: Option<Picked<'a>>,
    /// What was left of the call's time then.
    timeout: Option<Duration>,
    /// The waker that it was sent with has yet to be woken, so there is nothing to poll for.
    is_waiting: bool,
    pub(super) reply: Inbound,
}

/// The rest of a request that is a stream.
enum Rest {
    None,
    /// The lock is never taken. It lets a call's future be `Sync`, which a stream need not be.
    Unsent(Mutex<Box<Upload>>),
    Sending(Recall),
}

impl<'a> Attempt<'a> {
    #[inline]
    pub(super) fn new(
        servers: &'a Servers,
        method: &'a MethodName,
        request: &'a OutgoingRequest,
        rest: Option<Box<Upload>>,
    ) -> Self {
        let (rest, reply) =
            (rest.map_or(Rest::None, |it| Rest::Unsent(it.into())), Inbound::reply(None));
        Self {
            servers,
            method,
            request,
            rest,
            server: None,
            timeout: None,
            is_waiting: false,
            reply,
        }
    }

    /// Sends the request if a server has a connection. It is always ready, and `begin` must follow
    /// in the same poll. What the caller does in between hides in the wait for the reply.
    #[inline]
    pub(super) fn poll_send(&mut self, cx: &Context<'_>) -> Poll<()> {
        self.is_waiting = self.try_send(self.request.timeout, Some(cx.waker()));
        Poll::Ready(())
    }

    /// Waits for the reply to begin, from when on the call is not made again.
    #[inline]
    pub(super) async fn begin(&mut self) -> Result<(), Status> {
        if self.server.is_none() {
            // The rare ways are boxed, so that other calls do not carry their size around.
            Box::pin(self.connect_and_send(self.request.timeout)).await?;
        }
        match poll_fn(|cx| self.poll_begun(cx)).await {
            Ok(()) if !self.reply.is_one_large_message() => Ok(()),
            outcome => Box::pin(self.retry(outcome)).await,
        }
    }

    #[inline]
    fn poll_begun(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), CallError>> {
        if std::mem::take(&mut self.is_waiting) { Poll::Pending } else { self.reply.poll_begun(cx) }
    }

    /// Starts the call in one step, so that a wait which is given up is sure to have sent nothing.
    #[inline]
    fn try_send(&mut self, timeout: Option<Duration>, waker: Option<&Waker>) -> bool {
        let Some(server) = self.servers.pick() else { return false };
        let timeout = sooner(timeout, server.settings.timeout);
        let (method, items) = (self.method, &self.request.start.items()[..]);
        let call = NewCall { method, timeout, items, waker, has_remote_peer: true };
        let Some(call) = server.subchannel().and_then(|it| it.start_call(call)) else {
            return false;
        };
        (self.server, self.timeout) = (Some(server), timeout);
        self.follow(call);
        true
    }

    #[inline]
    fn follow(&mut self, call: Call) {
        if let Some(id) = self.request.trace_id {
            call.note_trace(id);
        }
        self.reply.follow(call);
        if let Rest::Unsent(_) = self.rest
            && let Rest::Unsent(upload) = std::mem::replace(&mut self.rest, Rest::None)
        {
            self.rest = Rest::Sending(upload.into_inner().start(&mut self.reply));
        }
    }

    async fn connect_and_send(&mut self, timeout: Option<Duration>) -> Result<(), Status> {
        // A balanced channel's calls wait for any of its servers, and count against the first.
        let permit = self.servers.all().first().map(|server| server.queue_call()).transpose();
        let _permit = permit.map_err(|limit| {
            status::never_sent(Status::resource_exhausted(status::queue_is_full(limit)))
        })?;
        let (servers, started, last_error) = (self.servers, Instant::now(), Mutex::new(None));
        let timeout = sooner(timeout, servers.timeout());
        let sending = async {
            for _ in 0..MAX_CONNECTIONS {
                let connected = servers.connect(Patience::FailFast, &last_error).await;
                connected.map_err(|error| status::from_connect_error(&error))?;
                let limit = sooner(timeout, servers.timeout());
                if self.try_send(limit.map(|limit| limit.saturating_sub(started.elapsed())), None) {
                    return Ok(());
                }
            }
            let closed = Status::unavailable("the connection closed as soon as it had opened");
            Err(status::never_sent(closed))
        };
        let Some(timeout) = timeout else { return sending.await };
        tokio::time::timeout(timeout, sending).await.unwrap_or_else(|_| {
            let message = format!("the deadline passed while connecting{}", as_cause(&last_error));
            Err(status::never_sent(Status::deadline_exceeded(message)))
        })
    }

    /// Goes on from a reply that has begun with a large message, or has failed to begin.
    async fn retry(&mut self, mut outcome: Result<(), CallError>) -> Result<(), Status> {
        let (mut retries, mut may_have_run) = (0, false);
        loop {
            let server = self.server.take().expect("the call has been sent");
            let is_idempotent = server.settings.idempotent.contains(&self.method.path);
            if outcome.is_ok() && is_idempotent && self.reply.is_one_large_message() {
                outcome = self.reply.fetch(WHOLE_REPLY_BYTES).await;
            }
            let Err(error) = outcome else { return Ok(()) };
            may_have_run |= error.may_have_run;
            let (failed_at, age) = (Instant::now(), self.reply.age());
            let failure = CallError { may_have_run, ..error.clone() };
            let failure = self.reply.fail(status::from_call_error(&failure, Role::Client));
            let is_lost = matches!(
                error.cause,
                Cause::Closed(_)
                    | Cause::GoingAway
                    | Cause::Reset(ResetCause::Lost | ResetCause::Refused)
            );
            let is_safe = !error.may_have_run || is_idempotent;
            if !is_lost || !is_safe || retries >= server.settings.max_retries {
                return Err(failure);
            }
            if let Rest::Sending(recall) = &mut self.rest {
                self.rest = Rest::Unsent(recall.await.map_err(|_| failure.clone())?.into());
            }
            if !server.subchannel().is_some_and(|it| it.may_retry(error.may_have_run)) {
                return Err(failure);
            }
            retries += 1;
            tracing::debug!(method = &*self.method.path, cause = failure.message(), "retrying");

            let left = self.timeout.map(|limit| limit.saturating_sub(age + failed_at.elapsed()));
            if !self.try_send(left, None) {
                let sent = self.connect_and_send(left).await;
                sent.map_err(|status| status::after_retry(&failure, &status))?;
            }
            outcome = poll_fn(|cx| self.reply.poll_begun(cx)).await;
        }
    }
}

#[inline]
fn sooner(one: Option<Duration>, other: Option<Duration>) -> Option<Duration> {
    match (one, other) {
        (Some(one), Some(other)) => Some(one.min(other)),
        _ => one.or(other),
    }
}

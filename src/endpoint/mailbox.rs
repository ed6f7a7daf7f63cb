//! Lets a task on a multi-thread runtime make a call without ever waiting for the lock.
//!
//! Whoever holds the lock starts the call, and later leaves the reply in the call's mailbox. The
//! task is woken once, however many others are calling.

use std::future::poll_fn;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use bytes::Bytes;
use parking_lot::Mutex;
use smallvec::SmallVec;

use super::place::{Place, RemoteId};
use super::state::State;
use super::{Call, Endpoint, Remote};
use crate::protocol::{Item, MethodName};
use crate::units::Time;

/// A call's place, and its row of the statistics.
type Started = (Place, usize);

#[derive(Default)]
pub(super) struct Mailbox(Mutex<Contents>);

#[derive(Default)]
struct Contents {
    reader: Option<Waker>,
    has_news: bool,
    /// The whole reply, if it is one small message. Any other news has to be read under the lock.
    reply: Option<Bytes>,
    /// The call, if its start was handed in and has found a connection, until its task takes it.
    start: Option<Started>,
}

impl Mailbox {
    /// As good as new, unless its last call still has it.
    fn emptied(mut self: Arc<Self>) -> Option<Arc<Self>> {
        *Arc::get_mut(&mut self)? = Self::default();
        Some(self)
    }

    /// Returns the task to wake.
    pub(super) fn deliver(&self, reply: Option<Bytes>) -> Option<Waker> {
        let mut contents = self.0.lock();
        (contents.has_news, contents.reply) = (true, reply);
        contents.reader.take()
    }

    fn poll_news<T>(&self, cx: &Context<'_>, take: impl FnOnce(&mut Contents) -> T) -> Poll<T> {
        let mut contents = self.0.lock();
        if contents.has_news {
            return Poll::Ready(take(&mut contents));
        }
        if !contents.reader.as_ref().is_some_and(|reader| reader.will_wake(cx.waker())) {
            contents.reader = Some(cx.waker().clone());
        }
        Poll::Pending
    }

    /// Waits for news, if there is a mailbox. The reply is given once.
    #[inline]
    pub(super) fn poll_reply(mailbox: Option<&Self>, cx: &Context<'_>) -> Poll<Option<Bytes>> {
        mailbox.map_or(Poll::Ready(None), |it| it.poll_news(cx, |contents| contents.reply.take()))
    }
}

impl State {
    /// Has news of a call that has just started go to `mailbox`.
    pub(super) fn forward_to(&mut self, call: Place, mailbox: &Arc<Mailbox>) {
        let port = &mut self.ports[call.port];
        if port.protocol.is_unanswered(call.key) {
            port.waiters(call.key).mailbox = Some(mailbox.clone());
        } else {
            self.deferred.wakers.extend(mailbox.deliver(None));
        }
        if self.driver.is_relieved() {
            self.wake_driver();
        }
    }

    /// A mailbox for a call that has just started, unless it is better off polling the link.
    #[inline]
    pub(super) fn mailbox_for(&mut self, endpoint: &Endpoint, call: Place) -> Option<Arc<Mailbox>> {
        if endpoint.is_single_threaded || self.ports[call.port].protocol.call_count() == 1 {
            return None;
        }
        let spare = self.ports[call.port].waiters(call.key).spare_mailbox.take();
        let mailbox = spare.and_then(Mailbox::emptied).unwrap_or_default();
        self.forward_to(call, &mailbox);
        Some(mailbox)
    }

    #[inline]
    fn start_with(
        &mut self,
        remote: RemoteId,
        method: &MethodName,
        (now, timeout): (Time, Option<Duration>),
        items: &mut [Option<Item>],
    ) -> Option<Started> {
        let place = self.start_call(remote, method, now, timeout)?;
        for item in items.iter_mut().filter_map(Option::take) {
            self.ports[place.port].protocol.write(self.now, place.key, item);
        }
        self.settle_call(place);
        Some((place, self.client_row(method)))
    }
}

impl Remote {
    /// Starts a call with its first items, if there is a connection.
    pub(crate) fn try_start(
        &self,
        method: &MethodName,
        timeout: Option<Duration>,
        items: &mut [Option<Item>],
    ) -> Option<Call> {
        let now = self.endpoint.now();
        let start = |state: &mut State| state.start_with(self.id, method, (now, timeout), items);
        let (place, row) = self.endpoint.with(start)?;
        Some(Call::outgoing(self.endpoint.clone(), place, row, now))
    }

    /// The same without blocking. If the items are the whole request, this may not return until
    /// the reply has begun, so the call may have been sent even if this is dropped.
    #[inline]
    pub(crate) async fn start_unblocked(
        &self,
        method: &MethodName,
        timeout: Option<Duration>,
        items: &mut [Option<Item>],
    ) -> Option<Call> {
        let (endpoint, now) = (&self.endpoint, self.endpoint.now());
        let is_whole = items.iter().flatten().any(|item| item.label.end);
        let mut start = |state: &mut State| {
            let started = state.start_with(self.id, method, (now, timeout), items)?;
            Some((started, is_whole.then(|| state.mailbox_for(endpoint, started.0)).flatten()))
        };
        let started = match endpoint.try_with(&mut start) {
            Some(started) => started,
            None if is_whole => return self.hand_in_start(method, (now, timeout), items).await,
            None => poll_fn(|cx| endpoint.poll_with(cx, &mut start)).await,
        };
        let ((place, row), mailbox) = started?;
        Some(Call::outgoing(endpoint.clone(), place, row, now).with_mailbox(mailbox))
    }

    async fn hand_in_start(
        &self,
        method: &MethodName,
        timing @ (now, _): (Time, Option<Duration>),
        items: &mut [Option<Item>],
    ) -> Option<Call> {
        let handed = HandedIn { endpoint: &self.endpoint, mailbox: Arc::default(), now };
        let (remote, method, mailbox) = (self.id, method.clone(), handed.mailbox.clone());
        let mut taken: SmallVec<[_; 2]> = items.iter_mut().map(Option::take).collect();
        self.endpoint.hand_in(move |state| {
            let started = state.start_with(remote, &method, timing, &mut taken);
            mailbox.0.lock().start = started;
            match started {
                Some((place, _)) => state.forward_to(place, &mailbox),
                None => state.deferred.wakers.extend(mailbox.deliver(None)),
            }
        });
        let start = poll_fn(|cx| handed.mailbox.poll_news(cx, |it| it.start.take())).await;
        start.map(|started| handed.call(started))
    }
}

/// Dropping it cancels the call, unless that has been taken.
struct HandedIn<'a> {
    endpoint: &'a Arc<Endpoint>,
    mailbox: Arc<Mailbox>,
    now: Time,
}

impl HandedIn<'_> {
    fn call(&self, (place, row): Started) -> Call {
        Call::outgoing(self.endpoint.clone(), place, row, self.now)
            .with_mailbox(Some(self.mailbox.clone()))
    }
}

impl Drop for HandedIn<'_> {
    fn drop(&mut self) {
        let take_start = || {
            let mut contents = self.mailbox.0.lock();
            (contents.start.is_some() || contents.has_news).then(|| contents.start.take())
        };
        // Taking the lock has every errand run.
        let start = take_start().or_else(|| self.endpoint.with(|_| take_start()));
        if let Some(started) = start.flatten() {
            drop(self.call(started));
        }
    }
}

//! Lets a caller outside the runtime's tasks poll the links itself.
//!
//! What `block_on` runs is in no run queue, so each exchange with the driver would cost it a system
//! call or a sleep. One such caller at a time *leads*, and polls for everyone. It never does so in
//! the poll that starts a call, so that call's siblings in a `join!` are sent first.

use std::task::{Context, Poll};

use super::ids::CallHandle;
use super::shared::Worker;
use super::spin::Slice;
use super::state::State;
use crate::units::Time;

/// Whether the current code runs in `block_on`, or on a thread that is not tokio's.
#[inline]
pub(super) fn is_outside_tasks() -> bool {
    tokio::task::try_id().is_none()
}

/// Polls the links for `call`. `Ready` means that it has news, or that it has to wait for the
/// driver like any other.
pub(super) fn poll_links(worker: &Worker, call: CallHandle, cx: &mut Context<'_>) -> Poll<()> {
    let mut slice = None;
    loop {
        match worker.with(|state| step(worker, state, call, &mut slice)) {
            None => {}
            Some(Poll::Ready(())) => return Poll::Ready(()),
            Some(Poll::Pending) => {
                cx.waker().wake_by_ref();
                return Poll::Pending;
            }
        }
    }
}

/// Returns `None` to go on.
fn step(
    worker: &Worker,
    state: &mut State,
    call: CallHandle,
    slice: &mut Option<Slice>,
) -> Option<Poll<()>> {
    // On one thread, polling would only hold up a driver that has work of its own.
    let is_in_the_way =
        worker.is_single_threaded() && state.duty().is_running() && state.tasks_are_active();
    let mut outcome = Some(Poll::Ready(()));
    if !is_in_the_way && state.protocol(call).call(call.key).is_unanswered() {
        let has_links = state.duty().borrow();
        if has_links {
            state.stay_awake();
        }
        let watches = has_links && !state.wants_transmit();
        let now = if watches { worker.watch_links(state) } else { worker.now() };
        let has_received = state.progress(now).has_received;
        outcome = judge(worker, state, call, slice.get_or_insert(Slice::new(now)), now);
        // A sibling may have been answered.
        if has_received && state.leaders().count() > 1 {
            state.leaders().spinner().on_arrival(now);
            outcome.get_or_insert(Poll::Pending);
        }
    }
    let has_left = outcome == Some(Poll::Ready(()));
    if has_left {
        state.leaders().leave();
    }
    if outcome.is_some() {
        state.flush(call.transport);
        // Nothing says that this future will be polled again, so others cannot depend on it.
        let is_uploading = state.transport(call.transport).waiters(call.key).writer.is_some();
        if is_uploading || state.has_other_waiters(has_left.into()) {
            state.give_links_back();
        }
    }
    outcome
}

fn judge(
    worker: &Worker,
    state: &mut State,
    call: CallHandle,
    slice: &mut Slice,
    now: Time,
) -> Option<Poll<()>> {
    if !state.protocol(call).call(call.key).is_unanswered() {
        state.leaders().spinner().on_arrival(now);
        return Some(Poll::Ready(()));
    }
    if !state.leaders().spinner().keeps_polling(worker.config().wait, now) {
        return Some(Poll::Ready(()));
    }
    slice.on_poll(now, false);
    let others_are_ready = !state.deferred().wakers.is_empty() || state.has_requests();
    (others_are_ready || slice.is_over(now) || worker.is_contended()).then_some(Poll::Pending)
}

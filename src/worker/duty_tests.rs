//! loom explores every interleaving of the wake-up protocol. A lost wake-up leaves a driver parked
//! for ever, which loom reports as a deadlock.
//!
//! The link here arms and looks in one step. That the real rings amount to this is checked by the
//! loom tests in `link/shm`.

use std::task::{Context, Poll, Wake, Waker};

use loom::sync::{Arc, Mutex};
use loom::thread::{self, JoinHandle, Thread};

use super::duty::{Duty, Epoch};
use crate::units::Time;

struct Unparker(Thread);

impl Wake for Unparker {
    fn wake(self: std::sync::Arc<Self>) {
        self.0.unpark();
    }
}

#[derive(Default)]
struct Link {
    has_packet: bool,
    armed: Option<Waker>,
}

#[derive(Default)]
struct State {
    duty: Duty,
    /// A task has written, and has left the sending to the driver.
    has_unsent: bool,
    is_answered: bool,
    /// The latest driver's, so that it can end once the call has.
    driver: Option<Waker>,
}

#[derive(Default)]
struct Model {
    state: Mutex<State>,
    link: Mutex<Link>,
}

impl Model {
    fn send_answer(&self) {
        let mut link = self.link.lock().unwrap();
        link.has_packet = true;
        link.armed.take().into_iter().for_each(Waker::wake);
    }

    /// Polling disarms the link.
    fn poll_link(&self, state: &mut State) {
        if std::mem::take(&mut state.has_unsent) {
            self.send_answer();
        }
        state.is_answered |= std::mem::take(&mut *self.link.lock().unwrap()).has_packet;
    }

    fn arm(&self, cx: &mut Context<'_>) -> Poll<()> {
        let mut link = self.link.lock().unwrap();
        link.armed = Some(cx.waker().clone());
        if link.has_packet { Poll::Ready(()) } else { Poll::Pending }
    }

    /// Takes a driver's steps until the call is answered, or the driver has been replaced.
    fn drive(&self, epoch: Epoch) {
        let waker = std::sync::Arc::new(Unparker(thread::current())).into();
        loop {
            let mut state = self.state.lock().unwrap();
            if !state.duty.step(epoch) {
                return assert!(!state.duty.stop(epoch), "a replaced driver has ended the worker");
            }
            state.driver = Some(Waker::clone(&waker));
            if !state.duty.is_borrowed() {
                state.duty.run();
                self.poll_link(&mut state);
            }
            if state.is_answered {
                return;
            }
            if state.duty.is_borrowed() || self.arm(&mut Context::from_waker(&waker)).is_pending() {
                state.duty.park(&waker, Time::NEVER);
                drop(state);
                thread::park();
            }
        }
    }

    /// A caller in `block_on` looks once, and then waits like any other.
    fn borrow_links(&self) {
        let mut state = self.state.lock().unwrap();
        if state.duty.borrow() {
            self.poll_link(&mut state);
        }
        if state.is_answered {
            return state.driver.take().into_iter().for_each(Waker::wake);
        }
        drop(state);
        let driver = self.state.lock().unwrap().duty.give_back(|cx| self.arm(cx));
        driver.into_iter().for_each(Waker::wake);
    }

    fn write(&self) {
        let mut state = self.state.lock().unwrap();
        state.has_unsent = true;
        let driver = state.duty.summon();
        drop(state);
        driver.into_iter().for_each(Waker::wake);
    }

    /// The monitor looks twice, and runs the new driver if it makes one.
    fn monitor(&self) {
        for _ in 0..2 {
            let replacement = self.state.lock().unwrap().duty.replace_if_stuck();
            if let Some(epoch) = replacement {
                return self.drive(epoch);
            }
        }
    }
}

/// Runs a driver beside the others, and checks that the call is answered.
fn check(others: [fn(&Model); 2]) {
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound = Some(4);
    builder.check(move || {
        let model = Arc::new(Model::default());
        let threads: [JoinHandle<()>; 2] = others.map(|other| {
            let model = model.clone();
            thread::spawn(move || other(&model))
        });
        let driver = model.clone();
        thread::spawn(move || driver.drive(Epoch::default())).join().unwrap();
        threads.into_iter().for_each(|thread| thread.join().unwrap());
        assert!(model.state.lock().unwrap().is_answered);
    });
}

#[test]
fn a_packet_is_noticed_whenever_the_links_are_borrowed_and_given_back() {
    check([Model::borrow_links, Model::send_answer]);
}

#[test]
fn a_write_is_sent_whoever_has_the_links() {
    check([Model::borrow_links, Model::write]);
}

#[test]
fn a_driver_can_be_replaced_at_any_step() {
    check([Model::monitor, Model::write]);
}

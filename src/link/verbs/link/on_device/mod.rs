//! Tests of the link on a real device, which they need. `scripts/softroce` provides one.
//!
//! They share the process's `memlock` limit, so they must run one at a time.

mod failure;
mod loans;
mod memory;
mod stripes;
mod traffic;

use std::future::poll_fn;
use std::net::Ipv4Addr;
use std::pin::pin;
use std::time::{Duration, Instant};

use futures::FutureExt;
use tokio::task::coop::unconstrained;

use super::VerbsLink;
use super::rail::Rail;
use crate::link::verbs::{
    Devices, Locality, QueuePairAddress, Route, VerbsError, VerbsOptions, decode_all, encode_all,
};
use crate::link::{Link, RemoteBuffer, Sink};
use crate::units::{ConnectionId, Lane};

const FIRST: ConnectionId = ConnectionId::new(0);
const SECOND: ConnectionId = ConnectionId::new(1);

/// Far longer than anything takes, even on an emulated CPU.
pub(in crate::link::verbs) const PATIENCE: Duration = Duration::from_secs(30);

/// Everything that a link has reported.
#[derive(Default)]
struct Log {
    packets: Vec<(ConnectionId, Lane, Vec<u8>)>,
    writable: Vec<ConnectionId>,
    failed: Vec<(ConnectionId, String)>,
    released: Vec<ConnectionId>,
    lent: Vec<RemoteBuffer>,
    fetched: usize,
    timestamps: Vec<u32>,
}

impl Sink for Log {
    fn packet(&mut self, connection: ConnectionId, lane: Lane, packet: &[u8]) {
        self.packets.push((connection, lane, packet.to_vec()));
    }

    fn timestamp(&mut self, nanos: u32) {
        self.timestamps.push(nanos);
    }

    fn lent(&mut self, _: ConnectionId, loan: RemoteBuffer) {
        self.lent.push(loan);
    }

    fn fetched(&mut self, _: ConnectionId) {
        self.fetched += 1;
    }

    fn writable(&mut self, connection: ConnectionId) {
        self.writable.push(connection);
    }

    fn failed(&mut self, connection: ConnectionId, cause: String) {
        self.failed.push((connection, cause));
    }

    fn released(&mut self, connection: ConnectionId) {
        self.released.push(connection);
    }
}

struct End {
    link: VerbsLink,
    /// One for each path of its connections.
    routes: Vec<Route>,
    log: Log,
}

impl End {
    fn new() -> Self {
        Self::with(&VerbsOptions::default())
    }

    fn with(options: &VerbsOptions) -> Self {
        Self::on(vec![route(options).unwrap()], options)
    }

    fn on(routes: Vec<Route>, options: &VerbsOptions) -> Self {
        Self { link: VerbsLink::open(&routes, options, 0).unwrap(), routes, log: Log::default() }
    }

    fn rail(&self) -> &Rail {
        &self.link.rails[0]
    }

    /// Drives the link until one of its steps has ended.
    fn finish<T>(&mut self, step: impl Future<Output = T>) -> T {
        let (mut step, mut outcome) = (pin!(unconstrained(step)), None);
        self.drive_until(|_| {
            outcome = step.as_mut().now_or_never();
            outcome.is_some()
        });
        outcome.unwrap()
    }

    fn create(&mut self, id: ConnectionId) -> Vec<QueuePairAddress> {
        let creating = self.link.create(id, &self.routes).unwrap();
        decode_all(&encode_all(&self.finish(creating).unwrap())).unwrap()
    }

    fn connect(
        &mut self,
        id: ConnectionId,
        peer: &[QueuePairAddress],
        is_last: bool,
    ) -> Result<(), VerbsError> {
        let joining = self.link.join(id, peer, is_last)?;
        let outcome = self.finish(joining);
        let paths = self.link.paths(id);
        self.drive_until(|end| {
            paths.iter().all(|&(rail, path)| !end.link.rails[rail].tracker().awaits_peer(path))
        });
        outcome
    }

    /// Returns the receive slots that it has when it has registered `slots`, or all that it can.
    fn provision(&mut self, lane: Lane, slots: u32) -> u32 {
        self.drive_until(|end| {
            end.link.provision(lane, slots);
            !end.link.is_provisioning(lane)
        });
        self.link.provision(lane, 0)
    }

    /// Sends one packet at once, if there is room.
    fn try_send(&mut self, id: ConnectionId, lane: Lane, packet: &[u8]) -> bool {
        let room = self.link.can_send(id, lane);
        if room {
            let (head, body) = packet.split_at(packet.len().min(8));
            self.link.send(id, lane, head, body);
            self.link.flush(id);
        }
        room
    }

    fn send(&mut self, id: ConnectionId, lane: Lane, packet: &[u8]) {
        self.drive_until(|end| end.try_send(id, lane, packet));
    }

    /// Polls and maintains the link until `done`.
    fn drive_until(&mut self, mut done: impl FnMut(&mut Self) -> bool) {
        let start = Instant::now();
        while !done(self) {
            assert!(start.elapsed() < PATIENCE, "gave up; failures: {:?}", self.log.failed);
            if !self.link.receive(&mut self.log) {
                self.link.maintain(&mut self.log);
                std::thread::yield_now();
            }
        }
    }

    /// Like [`End::drive_until`], but sleeps whenever it can, and only the link can wake it.
    async fn sleep_until(&mut self, done: impl Fn(&Log) -> bool) {
        while !done(&self.log) {
            poll_fn(|cx| self.link.poll_sleep(cx)).await;
            self.link.receive(&mut self.log);
        }
    }

    fn next_packet(&mut self) -> (ConnectionId, Lane, Vec<u8>) {
        self.drive_until(|end| !end.log.packets.is_empty());
        self.log.packets.remove(0)
    }

    fn close(&mut self, id: ConnectionId) {
        self.link.close(id);
        self.drive_until(|end| end.log.released.contains(&id));
        self.log.released.retain(|&released| released != id);
    }
}

pub(in crate::link::verbs) fn route(options: &VerbsOptions) -> Result<Route, VerbsError> {
    Devices::forget();
    let here = Locality::here(Ipv4Addr::LOCALHOST.into());
    Route::propose(&Devices::survey()?, options, here).map(|mut routes| routes.remove(0))
}

fn join(left: &mut End, right: &mut End, id: ConnectionId) {
    let (left_address, right_address) = (left.create(id), right.create(id));
    left.connect(id, &right_address, false).unwrap();
    right.connect(id, &left_address, true).unwrap();
}

fn impatient() -> VerbsOptions {
    VerbsOptions { ack_timeout: Some(Duration::from_millis(8)), ..Default::default() }
}

fn joined() -> (End, End) {
    let (mut left, mut right) = (End::new(), End::new());
    join(&mut left, &mut right, FIRST);
    (left, right)
}

fn pattern(seed: usize, length: usize) -> Vec<u8> {
    (0..length).map(|index| ((index + 7 * seed) % 251) as u8).collect()
}

/// Shows that `receiver` has all the slots that it claims, by filling them while it is not polled.
fn assert_slots_are_posted(sender: &mut End, receiver: &mut End, id: ConnectionId, lane: Lane) {
    let pool = receiver.rail().resources().receive_pool(lane);
    let packets: Vec<_> = (0..pool.slots() as usize).map(|seed| pattern(seed, 1000)).collect();
    packets.iter().for_each(|packet| sender.send(id, lane, packet));
    sender.drive_until(|end| end.rail().tracker().has_sent_all(id));
    for packet in packets {
        assert_eq!(receiver.next_packet(), (id, lane, packet));
    }
}

/// Fails if `work` hangs. The deadline is looked at first, so its timer cannot hide a lost wake-up.
async fn promptly<T>(work: impl Future<Output = T>) -> T {
    tokio::select! {
        biased;
        () = tokio::time::sleep(PATIENCE) => panic!("a wake-up was lost"),
        output = work => output,
    }
}

/// Runs a command of iproute2 in the guest.
fn run(command: &str) {
    let status = std::process::Command::new("sh").args(["-ec", command]).status().unwrap();
    assert!(status.success(), "{command}");
}

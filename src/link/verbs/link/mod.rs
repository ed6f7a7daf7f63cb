//! The link itself: a worker's connections through one set of ports.
//!
//! | To follow | Start at |
//! |---|---|
//! | A packet, on one port | `rail`, `sending`, `inbox` |
//! | A connection's queue pairs | `opening`, `connection`, `closing` |
//! | Registered memory | `resources`, `pool`, `registry` |
//! | Attachments | `loans`, `read_buffer` |
//! | Several ports, or a bond | `stripe`, `stripes` |

mod closing;
mod connection;
mod factory;
mod inbox;
mod loans;
#[cfg(test)]
pub(super) mod on_device;
mod opening;
mod pool;
mod rail;
mod read_buffer;
mod registry;
mod reorder;
mod resources;
mod sending;
mod stripe;
mod stripes;
mod wakeups;

use std::ops::Range;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::thread;
use std::time::{Duration, Instant};

use connection::Operation;
use futures::future::select_ok;
use opening::Reply;
use rail::Rail;
use read_buffer::{PendingReadBuffers, Purpose, VerbsReadBuffer};
use resources::Resources;
use stripe::Stripe;
use stripes::{Dispatch, Stripes};

use super::dimensions::Dimensions;
use super::sys::{Device, current_node};
use super::{Devices, QueuePairAddress, Route, VerbsError, VerbsOptions, distinct_ports, memlock};
use crate::congestion::Path;
use crate::link::shm::blocks::Frozen;
use crate::link::{
    LendOutcome, Lending, Link, LinkLimits, Preparing, ReadBuffer, RemoteBuffer, Sink, Usage,
};
use crate::units::{ConnectionId, Lane, Rate};

/// Progress is checked at each round of maintenance, but no more often than this.
const CHECK_INTERVAL: Duration = Duration::from_millis(80);

pub(crate) struct VerbsLink {
    rails: Vec<Rail>,
    stripes: Stripes,
    read_buffers: PendingReadBuffers,
    link_limits: LinkLimits,
    /// The NUMA node on which it was last maintained, if its rails are on several.
    node: Option<u32>,
    next_check: Instant,
}

impl VerbsLink {
    /// Opens a link for connections whose paths take `routes`, on a worker that has filled
    /// `earlier_links` for those. It blocks, and must be called within a tokio runtime.
    pub(crate) fn open(
        routes: &[Route],
        options: &VerbsOptions,
        earlier_links: u32,
    ) -> Result<Self, VerbsError> {
        Self::open_with(routes, options, earlier_links, |route| Device::open(&route.device))
    }

    fn open_with(
        routes: &[Route],
        options: &VerbsOptions,
        earlier_links: u32,
        open_device: impl Fn(&Route) -> Result<Device, VerbsError>,
    ) -> Result<Self, VerbsError> {
        memlock::await_releases();
        let ports = distinct_ports(routes);
        let rate =
            Rate::from_bits_per_second(ports.iter().map(|it| it.rate.bits_per_second()).sum());
        let share = options.share(memlock::limit());
        let open_rail = |route: &&Route| {
            let device = Arc::new(open_device(route)?);
            let (abilities, paths) = (device.abilities()?, paths_through(route, routes) as u32);
            // Any chunk may come by any port, so each is sized for the rate of all.
            let dimensions = Dimensions::new(abilities.limits, rate, share, paths, earlier_links)
                .fitted(share, memlock::room_to_open())?;
            let parts = Resources::open((&device, abilities), route, dimensions, options)?;
            Rail::new(device, parts, route, options)
        };
        let rails: Vec<_> = ports.iter().map(open_rail).collect::<Result<_, _>>()?;
        let path = Path::of_port(rate, routes[0].address.mtu);
        Ok(Self {
            link_limits: rails[0].resources().dimensions.link_limits(path),
            rails,
            stripes: Stripes::new(routes.len()),
            read_buffers: PendingReadBuffers::default(),
            node: routes[0].node,
            next_check: Instant::now(),
        })
    }

    /// Whether it was opened for connections on `routes`. One that has failed is for none, so that a
    /// new one is opened in its place.
    pub(crate) fn is_for(&self, routes: &[Route]) -> bool {
        !self.is_broken()
            && routes.len() <= self.stripes.max_paths()
            && routes.iter().all(|route| self.rail_of(route).is_some())
            && self.rails.iter().all(|rail| paths_through(rail.route(), routes) > 0)
    }

    pub(crate) fn has_room_for(&self, routes: &[Route]) -> bool {
        self.rails.iter().all(|it| it.resources().has_room_for(paths_through(it.route(), routes)))
    }

    /// Whether only the size of its queues, and not a lack of memory, could keep more peers out.
    pub(crate) fn is_fully_grown(&self) -> bool {
        self.rails.iter().any(|rail| rail.resources().receive_pool(Lane::Short).is_fully_grown())
    }

    /// The sizes on its first port, and whether attachments are read in place there.
    pub(super) fn dimensions(&self) -> (Dimensions, bool) {
        let resources = self.rails[0].resources();
        (resources.dimensions, resources.windows.is_some())
    }

    fn rail_of(&self, route: &Route) -> Option<usize> {
        self.rails.iter().position(|rail| rail.route().is_on_port_of(route))
    }

    /// Starts to make a path's queue pairs on each route. The result is what the peer must know of
    /// them, and comes while the link is being polled.
    pub(crate) fn create(
        &mut self,
        id: ConnectionId,
        routes: &[Route],
    ) -> Result<impl Future<Output = Result<Vec<QueuePairAddress>, VerbsError>> + use<>, VerbsError>
    {
        let rails: Option<Vec<_>> = routes.iter().map(|route| self.rail_of(route)).collect();
        let rails = rails.ok_or(VerbsError::OutOfOrder)?;
        let ids: Vec<_> = (0..routes.len()).map(|index| self.stripes.path_id(id, index)).collect();
        if routes.len() > 1 {
            self.stripes
                .insert(id, Stripe::new(id, rails.iter().copied().zip(ids.iter().copied())));
        }
        let mut replies = Vec::new();
        for (index, rail) in self.rails.iter_mut().enumerate() {
            let own = (0..routes.len()).filter(|&path| rails[path] == index);
            replies.push(rail.create(own.map(|path| (ids[path], routes[path].clone())).collect())?);
        }
        Ok(async move {
            let mut made = Vec::new();
            for reply in replies {
                made.push(outcome(reply).await?.into_iter());
            }
            Ok(rails.into_iter().filter_map(|rail| made[rail].next()).collect())
        })
    }

    /// Starts to join each path to the peer's. The result comes when one has been, or none can be. The
    /// end that `is_last` to join finds out which paths work.
    pub(crate) fn join(
        &mut self,
        id: ConnectionId,
        peers: &[QueuePairAddress],
        is_last: bool,
    ) -> Result<impl Future<Output = Result<(), VerbsError>> + use<>, VerbsError> {
        let paths = self.paths(id);
        if paths.len() != peers.len() {
            return Err(VerbsError::MalformedAddress("it has another number of paths"));
        }
        let mut replies = Vec::new();
        for ((rail, path), peer) in paths.into_iter().zip(peers) {
            replies.push(Box::pin(outcome(self.rails[rail].join(path, peer.clone())?)));
        }
        self.stripes.get(id).filter(|_| is_last).inspect(|it| it.ask_for_proof(&mut self.rails));
        Ok(async { select_ok(replies).await.map(drop) })
    }

    /// How many paths of a striped connection work now, and how many have at best.
    pub(crate) fn live_paths(&self, id: ConnectionId) -> Option<(usize, usize)> {
        self.stripes.get(id).map(Stripe::live_paths)
    }

    /// The rail of each of a connection's paths, and its identifier there.
    fn paths(&self, id: ConnectionId) -> Vec<(usize, ConnectionId)> {
        match self.stripes.get(id) {
            Some(stripe) => stripe.paths().iter().map(|path| (path.rail, path.id)).collect(),
            None => vec![(0, self.stripes.path_id(id, 0))],
        }
    }

    #[inline]
    fn carrier(&mut self, id: ConnectionId) -> Carrier<'_> {
        let path = self.stripes.path_id(id, 0);
        match self.stripes.get_mut(id) {
            Some(stripe) => Carrier::Striped(stripe, &mut self.rails),
            None => Carrier::Plain(&mut self.rails[0], path),
        }
    }

    fn prepare_read_buffer(
        &mut self,
        id: ConnectionId,
        size: usize,
        purpose: Purpose,
    ) -> Preparing {
        self.read_buffers.prepare(&mut self.rails, (id, self.stripes.path_id(id, 0)), size, purpose)
    }
}

/// What carries one connection.
enum Carrier<'a> {
    Plain(&'a mut Rail, ConnectionId),
    Striped(&'a mut Stripe, &'a mut [Rail]),
}

fn paths_through(port: &Route, routes: &[Route]) -> usize {
    routes.iter().filter(|route| route.is_on_port_of(port)).count()
}

async fn outcome<T>(reply: Reply<T>) -> Result<T, VerbsError> {
    reply.await.unwrap_or_else(|_| Err(VerbsError::Broken("it has been closed".into())))
}

impl Link for VerbsLink {
    fn link_limits(&self) -> LinkLimits {
        self.link_limits
    }

    /// A packet may come by any port, so each must have a slot for it.
    fn provision(&mut self, lane: Lane, slots: u32) -> u32 {
        self.rails.iter_mut().map(|rail| rail.provision(lane, slots)).min().unwrap_or(0)
    }

    fn is_provisioning(&self, lane: Lane) -> bool {
        self.rails.iter().any(|rail| rail.resources().receive_pool(lane).is_growing())
    }

    fn expect(&mut self, id: ConnectionId, packets: [u32; 2]) {
        if let Carrier::Plain(rail, path) = self.carrier(id) {
            rail.expect(path, packets);
        }
    }

    fn can_send(&mut self, id: ConnectionId, lane: Lane) -> bool {
        let node = self.node;
        match self.carrier(id) {
            Carrier::Plain(rail, path) => rail.can_send(path, lane),
            Carrier::Striped(stripe, rails) => stripe.can_send(rails, lane, node),
        }
    }

    fn send(&mut self, id: ConnectionId, lane: Lane, head: &[u8], body: &[u8]) {
        match self.carrier(id) {
            Carrier::Plain(rail, path) => rail.send(path, lane, [head, body], None),
            Carrier::Striped(stripe, rails) => stripe.send(rails, lane, [head, body]),
        }
    }

    fn flush(&mut self, _: ConnectionId) {
        self.rails.iter_mut().for_each(Rail::flush);
    }

    fn receive(&mut self, sink: &mut dyn Sink) -> bool {
        let Self { rails, stripes, .. } = self;
        let mut dispatch = Dispatch { stripes, sink, has_one_clock: rails.len() == 1 };
        let is_busy =
            rails.iter_mut().fold(false, |is_busy, rail| is_busy | rail.receive(&mut dispatch));
        is_busy | self.stripes.attend(&mut self.rails, self.node, sink)
    }

    fn poll_sleep(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        let is_armed = self.rails.iter_mut().all(|rail| rail.poll_sleep(cx).is_pending());
        if is_armed { Poll::Pending } else { Poll::Ready(()) }
    }

    fn may_have_news(&mut self) -> bool {
        self.rails.iter_mut().any(Rail::may_have_news)
    }

    fn maintain(&mut self, sink: &mut dyn Sink) {
        self.receive(sink);
        let now = Instant::now();
        self.rails.iter_mut().for_each(|rail| rail.maintain(now));
        if now >= self.next_check {
            self.next_check = now + CHECK_INTERVAL;
            self.stripes.check(&mut self.rails);
            self.read_buffers.maintain(&self.rails);
        }
        if self.rails.iter().any(|rail| rail.route().node != self.rails[0].route().node) {
            self.node = current_node();
        }
        self.receive(sink);
    }

    fn close(&mut self, id: ConnectionId) {
        if !self.stripes.close(id, &mut self.rails) {
            self.rails[0].close(self.stripes.path_id(id, 0));
        }
    }

    fn is_broken(&self) -> bool {
        self.rails.iter().any(|rail| rail.check_working().is_err())
    }

    fn lending(&mut self) -> Option<&mut dyn Lending> {
        Some(self)
    }

    fn usage(&self) -> Usage {
        let sum = |count: fn(&Rail) -> u64| self.rails.iter().map(count).sum();
        Usage {
            queue_pairs: sum(|rail| 2 * u64::from(rail.tracker().connections())),
            pinned_bytes: sum(|rail| rail.resources().allowance.reservation.bytes()),
        }
    }
}

impl Lending for VerbsLink {
    fn read_bytes(&mut self, id: ConnectionId) -> u32 {
        let mut paths = self.paths(id).into_iter();
        let can_read = paths
            .all(|(rail, path)| self.rails[rail].connection(path).is_none_or(|it| it.can_read()));
        let has_windows = self.rails.iter().all(|rail| rail.resources().windows.is_some());
        if can_read && has_windows { self.dimensions().0.read_bytes() } else { 0 }
    }

    fn lend(&mut self, id: ConnectionId, bytes: &[u8]) -> LendOutcome {
        let Some(block) = Frozen::holding(bytes) else { return LendOutcome::Refused };
        match self.carrier(id) {
            Carrier::Striped(stripe, rails) => stripe.lend(rails, &block),
            Carrier::Plain(rail, path) => match rail.prepare_loan(path, &block, 1) {
                Poll::Pending => LendOutcome::Busy,
                Poll::Ready(registration) => (registration
                    .and_then(|it| rail.lend(path, it, block)))
                .map_or(LendOutcome::Refused, LendOutcome::Soon),
            },
        }
    }

    fn reclaim(&mut self, id: ConnectionId, loan: RemoteBuffer) {
        match self.carrier(id) {
            Carrier::Plain(rail, path) => rail.enqueue(path, Operation::Invalidate(loan)),
            Carrier::Striped(stripe, rails) => stripe.reclaim(rails, loan),
        }
    }

    fn prepare(&mut self, id: ConnectionId, size: usize, can_wait: bool) -> Preparing {
        self.prepare_read_buffer(id, size, Purpose::Attachment { can_wait })
    }

    fn lends_messages(&self) -> bool {
        self.rails.iter().all(|rail| rail.registry().takes_messages())
    }

    fn prepare_for_message(&mut self, id: ConnectionId, size: usize) -> Preparing {
        self.prepare_read_buffer(id, size, Purpose::Message)
    }

    fn read(
        &mut self,
        id: ConnectionId,
        loan: RemoteBuffer,
        range: Range<usize>,
        read_buffer: &dyn ReadBuffer,
    ) {
        let read_buffer = VerbsReadBuffer::of(read_buffer, &range);
        match self.carrier(id) {
            Carrier::Plain(rail, path) => {
                rail.enqueue(path, Operation::Read { loan, range, into: read_buffer.hold(0) });
            }
            Carrier::Striped(stripe, rails) => stripe.read(rails, loan, range, read_buffer),
        }
    }

    fn start(&mut self, id: ConnectionId) {
        match self.carrier(id) {
            Carrier::Plain(rail, path) => rail.start(path),
            Carrier::Striped(stripe, rails) => stripe.start(rails),
        }
    }
}

/// Destroying a link is many slow calls, and may come after its runtime has shut down. So it gets a
/// thread of its own, or failing that is done here.
impl Drop for VerbsLink {
    fn drop(&mut self) {
        Devices::forget();
        let parts = (std::mem::take(&mut self.stripes), std::mem::take(&mut self.rails));
        let thread = thread::Builder::new().name("weir-close".into()).spawn(|| drop(parts));
        memlock::expect_release_by(thread.ok());
    }
}

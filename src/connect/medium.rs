//! Finds or opens the link that a connection needs on one of an endpoint's workers.

use std::collections::BTreeMap;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;

use super::endpoint::Endpoint;
use crate::congestion::{self, Arbiter, Rate};
use crate::link::mux::MuxLink;
use crate::link::piped::{PipedLink, Shape};
use crate::link::shm::ShmLink;
use crate::link::tcp::TcpLink;
use crate::link::verbs::{self, VerbsLink};
use crate::link::{Link, LinkKind};
use crate::protocol::Protocol;
use crate::worker::{Transport, TransportId, find_transport};

#[derive(Clone, Copy)]
pub(super) enum Medium<'a> {
    Shm,
    Tcp,
    Rdma(&'a verbs::Route),
    Piped(LinkKind, &'static Shape),
    Multiplexer,
}

impl Medium<'_> {
    /// For a multiplexer, this is `Auto` until that has said.
    pub(super) fn kind(self) -> LinkKind {
        match self {
            Self::Shm => LinkKind::Shm,
            Self::Tcp => LinkKind::Tcp,
            Self::Rdma(_) => LinkKind::Rdma,
            Self::Piped(kind, _) => kind,
            Self::Multiplexer => LinkKind::Auto,
        }
    }

    /// The worker's transport for it, which is opened if there is none.
    pub(super) fn transport(
        self,
        endpoint: &Endpoint,
        worker: usize,
    ) -> Result<TransportId, String> {
        find_transport(endpoint.workers().get(worker), |it| self.is_on(it), || self.open(endpoint))
    }

    fn is_on(self, transport: &mut Transport) -> bool {
        match self {
            Self::Shm => transport.link_as::<ShmLink>().is_some(),
            Self::Tcp => transport.link_as::<TcpLink>().is_some(),
            Self::Rdma(route) => {
                transport.link_as().is_some_and(|it: &mut VerbsLink| it.serves(route))
            }
            Self::Piped(_, shape) => {
                transport.link_as().is_some_and(|it: &mut PipedLink| it.has_shape(shape))
            }
            Self::Multiplexer => transport.link_as::<MuxLink>().is_some(),
        }
    }

    fn open(self, endpoint: &Endpoint) -> Result<Transport, String> {
        let config = endpoint.config();
        let link: Box<dyn Link> = match self {
            Self::Shm => Box::new(ShmLink::new()),
            Self::Tcp => Box::new(TcpLink::new()),
            Self::Rdma(route) => {
                Box::new(VerbsLink::open(route, &config.verbs).map_err(|it| it.to_string())?)
            }
            Self::Piped(_, shape) => Box::new(PipedLink::new(shape)),
            Self::Multiplexer => Box::new(MuxLink::new()),
        };
        let geometry = link.geometry();
        (geometry.signals.check("the link", &config.congestion, &**endpoint.controller()))
            .map_err(|error| error.to_string())?;
        let controller = match self {
            // The fabric is under the multiplexer's controller, and two would fight.
            Self::Multiplexer => congestion::lookup("none").map_err(|error| error.to_string())?,
            _ => endpoint.controller().clone(),
        };
        let mut protocol = Protocol::new(geometry, config.limits, controller);
        let name = match self {
            Self::Rdma(route) => {
                protocol.share_port(arbiter(route.port_name(), geometry.path.line_rate));
                route.port_name()
            }
            _ => self.kind().to_string(),
        };
        protocol.share_budgets(&endpoint.budgets(name));
        Ok(Transport::new(link, protocol, config.host.clone()))
    }
}

/// How many of the endpoint's workers may have connections on a link.
pub(super) fn worker_count(endpoint: &Endpoint, link: LinkKind) -> usize {
    let most = match link {
        LinkKind::Rdma => endpoint.config().verbs.max_links(),
        // The multiplexer has one thread, and rings for each worker that attaches to it.
        LinkKind::Auto => 1,
        _ => usize::MAX,
    };
    most.min(endpoint.workers().capacity())
}

/// The one arbiter of a NIC's port in this process, for all its endpoints, shards and workers.
fn arbiter(port: String, line_rate: Rate) -> Arc<Arbiter> {
    static ARBITERS: Mutex<BTreeMap<String, Weak<Arbiter>>> = Mutex::new(BTreeMap::new());
    let mut arbiters = ARBITERS.lock();
    let entry = arbiters.entry(port).or_default();
    let arbiter = entry.upgrade().unwrap_or_else(|| Arbiter::new(line_rate));
    *entry = Arc::downgrade(&arbiter);
    arbiter
}

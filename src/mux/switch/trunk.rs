//! What is waiting to cross one trunk, and what is crossing it.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::{Arc, Weak};

use tokio::sync::oneshot;

use super::endpoint::Slot;
use super::fair::FairQueue;
use super::frame::{Frame, Read};
use crate::link::LinkKind;
use crate::link::mux::READ_BYTES;
use crate::link::sealing::Seal;
use crate::link::trunk::TrunkId;
use crate::link::verbs::trunks::Pinned;
use crate::units::{SHORT_SLOT_BYTES, Time};

/// What a trunk's sessions are told of it, and how another thread names it.
#[derive(Clone)]
pub(crate) struct TrunkInfo {
    pub(crate) group: usize,
    pub(crate) id: TrunkId,
    pub(crate) link: LinkKind,
    pub(crate) is_encrypted: bool,
    pub(super) life: Weak<()>,
}

impl TrunkInfo {
    pub(crate) fn is_alive(&self) -> bool {
        self.life.strong_count() > 0
    }
}

/// Something for the short lane that keeps its place among its session's packets.
#[derive(Clone, Copy)]
pub(super) struct Outgoing {
    pub(super) session: u32,
    /// None stands for the session's end.
    pub(super) packet: Option<Slot>,
}

/// A bulk packet that one of this host's processes is to get.
pub(super) struct Fetch {
    pub(super) session: u32,
    pub(super) len: u32,
    pub(super) target: Target,
}

pub(super) enum Target {
    /// A slot for arriving chunks.
    Chunk(u8),
    ReadBuffer(Arc<Pinned>, Read),
}

/// The bulk packet that the peer has asked for.
pub(super) enum Answer {
    Empty,
    Chunk(Slot),
    Loan { session: u32, key: u64, pinned: Arc<Pinned>, range: Range<usize> },
}

pub(super) struct Trunk {
    pub(super) info: TrunkInfo,
    /// None once it has failed.
    pub(super) life: Option<Arc<()>>,
    pub(super) seal: Option<Box<Seal>>,
    /// This end has called the other, and so opens the sessions.
    pub(super) is_dialed: bool,
    /// Is told when the probe has come back.
    pub(super) prover: Option<oneshot::Sender<()>>,
    /// They go ahead of packets.
    pub(super) frames: VecDeque<Frame>,
    /// What this turn has brought.
    pub(super) fresh: Vec<Outgoing>,
    /// What has found no room. A process sends several in a row, so that they cross as one run.
    pub(super) packets: FairQueue<Outgoing, { 4 * SHORT_SLOT_BYTES as isize }>,
    pub(super) wanted: FairQueue<Fetch, { READ_BYTES as isize }>,
    pub(super) fetching: VecDeque<Fetch>,
    pub(super) answers: VecDeque<Answer>,
    pub(super) answering: VecDeque<Answer>,
    /// What it has of the host's window for bulk packets.
    pub(super) window_bytes: usize,
    /// When one was last fetched, or asked for with none under way.
    pub(super) fetched_at: Time,
    pub(super) sessions: u32,
    /// Those that are over here, and whose end the peer has yet to confirm.
    pub(super) lingering: usize,
    pub(super) idle_since: Time,
    /// It is on the list of those with something to send, and on that of those with something to fetch.
    pub(super) is_active: bool,
    pub(super) is_in_line: bool,
    pub(super) is_closed: bool,
}

impl Trunk {
    pub(super) fn new(
        (group, id, link): (usize, TrunkId, LinkKind),
        seal: Option<Box<Seal>>,
        is_dialed: bool,
        now: Time,
    ) -> Self {
        let life = Arc::new(());
        Self {
            info: TrunkInfo {
                group,
                id,
                link,
                is_encrypted: seal.is_some(),
                life: Arc::downgrade(&life),
            },
            life: Some(life),
            seal,
            is_dialed,
            prover: None,
            frames: VecDeque::new(),
            packets: FairQueue::default(),
            fresh: Vec::new(),
            wanted: FairQueue::default(),
            fetching: VecDeque::new(),
            answers: VecDeque::new(),
            answering: VecDeque::new(),
            window_bytes: 0,
            fetched_at: now,
            sessions: 0,
            lingering: 0,
            idle_since: now,
            is_active: false,
            is_in_line: false,
            is_closed: false,
        }
    }

    #[inline]
    pub(super) fn is_alive(&self) -> bool {
        self.life.is_some()
    }

    #[inline]
    pub(super) fn is_rdma(&self) -> bool {
        matches!(self.info.link, LinkKind::Rdma)
    }

    /// Whether the NIC can take its packets from where they lie, and put them where they belong.
    #[inline]
    pub(super) fn is_zero_copy(&self) -> bool {
        self.is_rdma() && !self.info.is_encrypted
    }

    #[inline]
    pub(super) fn has_backlog(&self) -> bool {
        self.packets.front().is_some()
            || !self.fresh.is_empty()
            || !self.frames.is_empty()
            || !self.answers.is_empty()
    }
}

//! Loans on `rdma`: a window on the bulk lane's queue pair, which the peer reads through.
//!
//! A key is told to the peer only once its binding has completed, since it travels on the other
//! queue pair. Lent bytes are held until their window's invalidation has completed, and a read's
//! landing until the read has. Failing that, both are held until the connection is destroyed.

use std::any::Any;
use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;

use super::pool::Allowance;
use super::resources::Resources;
use crate::link::shm::blocks::{Audience, Block, Frozen};
use crate::link::verbs::sys::{OneSided, Registration, Window};
use crate::link::{Landing, Loan};

pub(super) const READ_BYTES: u32 = 256 << 10;
/// As many as the protocol has unfinished on a connection.
pub(super) const MAX_READS: u8 = 8;
/// Twice the protocol's loans, since each window outlasts its loan by an invalidation.
pub(super) const WINDOWS_PER_CONNECTION: usize = 8;
/// The longest window that mlx5 binds.
pub(super) const MAX_WINDOW_BYTES: usize = 1 << 31;
const MAX_SPARE_WINDOWS: usize = 64;

/// What a link keeps for the loans of all its connections.
pub(super) struct Windows {
    spare: Vec<Counted>,
    /// Has a holder for each window.
    count: Arc<()>,
    limit: usize,
}

type Counted = (Window, Arc<()>);

impl Windows {
    pub(super) fn new(limit: u32) -> Self {
        Self { spare: Vec::new(), count: Arc::new(()), limit: limit as usize }
    }

    /// Prepares a window on `bytes`, which lie in `block`.
    pub(super) fn bind(
        &mut self,
        resources: &mut Resources,
        block: Frozen,
        bytes: &[u8],
    ) -> Option<Binding> {
        let Resources { allowance, domain, .. } = resources;
        let registration =
            allowance.registry.acquire(domain, &mut allowance.reservation, block.pages(), true)?;
        let window = self.spare.pop().or_else(|| {
            let has_room = Arc::strong_count(&self.count) <= self.limit;
            Some((has_room.then(|| Window::new(domain).ok())??, self.count.clone()))
        })?;
        let loan = Loan { key: window.0.next_key(), address: bytes.as_ptr().addr() as u64 };
        Some(Binding { window, registration, _block: block, loan, length: bytes.len() })
    }

    /// Takes back a window whose invalidation has completed.
    pub(super) fn recycle(&mut self, binding: Binding) {
        if self.spare.len() < MAX_SPARE_WINDOWS {
            self.spare.push(binding.window);
        }
    }
}

/// Fields drop in order: the window is unbound before what it opens is let go.
pub(super) struct Binding {
    window: Counted,
    pub(super) registration: Arc<Registration>,
    _block: Frozen,
    pub(super) loan: Loan,
    length: usize,
}

impl Binding {
    pub(super) fn request(&self) -> OneSided<'_> {
        let Self { window: (window, _), registration, loan, length, .. } = self;
        OneSided::Bind { window, registration, loan: *loan, length: *length }
    }
}

#[derive(Clone)]
pub(super) struct VerbsLanding {
    pub(super) registration: Arc<Registration>,
    block: Arc<Block>,
}

impl VerbsLanding {
    pub(super) fn new(resources: &mut Resources, size: usize, can_wait: bool) -> Option<Self> {
        let Resources { allowance: Allowance { registry, reservation, .. }, domain, .. } =
            resources;
        let block = match Block::spare(size, Audience::NOBODY, |pages| registry.has(pages)) {
            Some(block) => block,
            None if can_wait && registry.is_full || !registry.could_hold(size) => return None,
            None => Block::new(size, Audience::NOBODY)?,
        };
        let registration = registry.acquire(domain, reservation, block.pages(), !can_wait)?;
        Some(Self { registration, block: block.into() })
    }

    /// A message can come as chunks at little more cost, so no registration makes way for it.
    pub(super) fn for_message(resources: &mut Resources, size: usize) -> Option<Self> {
        let Resources { allowance: Allowance { registry, reservation, .. }, domain, .. } =
            resources;
        let block = match Block::spare(size, Audience::DEVICES, |pages| registry.has(pages)) {
            Some(block) => block,
            None => Block::for_message(size, || !registry.is_full && registry.takes_messages())?,
        };
        let registration = registry.acquire(domain, reservation, block.pages(), false)?;
        Some(Self { registration, block: block.into() })
    }

    /// Takes a hold on `landing` for a read of `range`.
    pub(super) fn hold(landing: &dyn Landing, range: &Range<usize>) -> Self {
        let this: &Self = (landing as &dyn Any).downcast_ref().expect("this link made it");
        assert!(range.end <= this.block.len());
        this.clone()
    }
}

impl Landing for VerbsLanding {
    fn finish(self: Box<Self>) -> Option<Bytes> {
        Arc::into_inner(self.block).map(Block::freeze)
    }
}

//! Heap memory for messages, arranged so that a steady stream of them does not allocate.

use std::cell::{Cell, RefCell};
use std::collections::TryReserveError;
use std::ops::Deref;

use bytes::{Bytes, BytesMut};
use parking_lot::Mutex;

/// The allocator gives buffers of about this size back to the kernel, and faulting their pages in
/// again costs several times more than filling them.
const MIN_RECYCLED_BYTES: usize = 64 << 10;
const MAX_SPARE_BYTES: usize = 32 << 20;
const MAX_SPARE_BUFFERS: usize = 32;
/// What an application can keep alive by keeping one small message.
const ARENA_PAGE_BYTES: usize = 8 << 10;
/// What each thread keeps of the scratch buffers that it has used.
const MAX_SCRATCH_BYTES: usize = 1 << 20;

static SPARE: Mutex<Vec<Vec<u8>>> = Mutex::new(Vec::new());

/// An empty buffer with room for `size` bytes.
pub(crate) fn try_take(size: usize) -> Result<Vec<u8>, TryReserveError> {
    if size >= MIN_RECYCLED_BYTES {
        let mut spare = SPARE.lock();
        let fits = |buffer: &Vec<u8>| (size..size + size / 4).contains(&buffer.capacity());
        if let Some(newest) = spare.iter().rposition(fits) {
            return Ok(spare.remove(newest));
        }
    }
    let mut buffer = Vec::new();
    // Rounded up, so that a request's buffer can serve a reply that is a few bytes longer.
    buffer.try_reserve_exact((size + size / 64).next_multiple_of(64))?;
    Ok(buffer)
}

/// Shares a buffer, which is recycled when its last user has done with it.
pub(crate) fn share(buffer: Vec<u8>) -> Bytes {
    if (MIN_RECYCLED_BYTES..=MAX_SPARE_BYTES / 2).contains(&buffer.capacity()) {
        Bytes::from_owner(Recycled(buffer))
    } else {
        buffer.into()
    }
}

struct Recycled(Vec<u8>);

impl AsRef<[u8]> for Recycled {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

impl Drop for Recycled {
    fn drop(&mut self) {
        self.0.clear();
        let mut spare = SPARE.lock();
        spare.push(std::mem::take(&mut self.0));
        while spare.len() > MAX_SPARE_BUFFERS
            || spare.iter().map(Vec::capacity).sum::<usize>() > MAX_SPARE_BYTES
        {
            spare.remove(0);
        }
    }
}

/// Cuts small messages from a page, which is used again once all of them have been dropped.
#[derive(Debug, Default)]
pub(crate) struct Arena {
    page: BytesMut,
    /// While calls overlap, a page's last messages outlive its room, so two pages take turns.
    resting: BytesMut,
}

impl Arena {
    /// Runs `fill` on an empty buffer with room for `expected` bytes, and returns what it wrote.
    pub(crate) fn build<E>(
        &mut self,
        expected: usize,
        fill: impl FnOnce(&mut BytesMut) -> Result<(), E>,
    ) -> Result<Bytes, E> {
        self.make_room(expected);
        let outcome = fill(&mut self.page);
        let outgrew_page = self.page.capacity() > ARENA_PAGE_BYTES;
        let bytes = if outgrew_page { std::mem::take(&mut self.page) } else { self.page.split() };
        outcome.map(|()| bytes.freeze())
    }

    #[inline]
    pub(crate) fn copy(&mut self, bytes: &[u8]) -> Bytes {
        if bytes.is_empty() {
            return Bytes::new();
        }
        self.make_room(bytes.len());
        self.page.extend_from_slice(bytes);
        self.page.split().freeze()
    }

    #[inline]
    fn make_room(&mut self, bytes: usize) {
        if self.page.capacity() < bytes {
            self.turn_page(bytes);
        }
    }

    #[cold]
    fn turn_page(&mut self, bytes: usize) {
        if self.page.try_reclaim(bytes) {
            return;
        }
        std::mem::swap(&mut self.page, &mut self.resting);
        if !self.page.try_reclaim(bytes) {
            self.page = BytesMut::with_capacity(ARENA_PAGE_BYTES.max(bytes));
        }
    }
}

/// A buffer in which messages are encoded on their way into a packet. It takes its memory from the
/// thread's spares when it is first written, and gives that back when it is dropped.
#[derive(Debug, Default)]
pub(crate) struct Scratch(Vec<u8>);

/// One thread's spare scratch buffers, and the sum of their capacities.
struct Spares(Vec<Vec<u8>>, usize);

thread_local!(static SPARES: RefCell<Spares> = const { RefCell::new(Spares(Vec::new(), 0)) });

impl Scratch {
    #[inline]
    pub(crate) fn get(&mut self) -> &mut Vec<u8> {
        if self.0.capacity() == 0 {
            let _ = SPARES.try_with(|spares| {
                let Spares(buffers, bytes) = &mut *spares.borrow_mut();
                self.0 = buffers.pop().unwrap_or_default();
                *bytes -= self.0.capacity();
            });
        }
        &mut self.0
    }

    /// Shares its bytes, in memory that is not much larger than they are.
    pub(crate) fn freeze(self) -> Bytes {
        match self.len() {
            size if size <= ARENA_PAGE_BYTES / 2 => with_arena(|arena| arena.copy(&self)),
            size if size < self.0.capacity() / 4 => Bytes::copy_from_slice(&self),
            _ => Bytes::from_owner(self),
        }
    }
}

impl Deref for Scratch {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        &self.0
    }
}

impl AsRef<[u8]> for Scratch {
    fn as_ref(&self) -> &[u8] {
        self
    }
}

impl Drop for Scratch {
    #[inline]
    fn drop(&mut self) {
        if self.0.capacity() > 0 {
            let _ = SPARES.try_with(|spares| {
                let Spares(buffers, bytes) = &mut *spares.borrow_mut();
                if *bytes + self.0.capacity() <= MAX_SCRATCH_BYTES {
                    *bytes += self.0.capacity();
                    self.0.clear();
                    buffers.push(std::mem::take(&mut self.0));
                }
            });
        }
    }
}

/// Lends this thread's arena. `borrower` may be user code that panics or comes back here.
pub(crate) fn with_arena<T>(borrower: impl FnOnce(&mut Arena) -> T) -> T {
    thread_local!(static ARENA: Cell<Option<Box<Arena>>> = const { Cell::new(None) });
    let mut arena = ARENA.try_with(Cell::take).ok().flatten().unwrap_or_default();
    let result = borrower(&mut arena);
    let _ = ARENA.try_with(|slot| slot.set(Some(arena)));
    result
}

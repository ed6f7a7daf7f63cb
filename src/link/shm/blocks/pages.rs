//! The mappings behind blocks: this process's own, and a peer's.

#![allow(unsafe_code)]

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::ptr::{self, NonNull};
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};

use rustix::fs::{self, MemfdFlags, SealFlags};
use rustix::mm::{self, Advice, MapFlags, ProtFlags};
use rustix::process::{Resource, getrlimit};

/// A quarter of the mappings that Linux allows a process by default.
const MAX_MAPPINGS: usize = 16_384;
/// Blocks take at most one in this many of the descriptors that the process may open.
const DESCRIPTOR_SHARE: u64 = 8;

static MAPPINGS: AtomicUsize = AtomicUsize::new(0);
static FILES: AtomicUsize = AtomicUsize::new(0);

/// One of a limited number of something, which goes back when it is dropped.
#[derive(Debug)]
struct Counted(&'static AtomicUsize);

impl Counted {
    fn take(count: &'static AtomicUsize, limit: usize) -> Option<Self> {
        let taken = Self(count);
        (count.fetch_add(1, Ordering::Relaxed) < limit).then_some(taken)
    }
}

impl Drop for Counted {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Ordering::Relaxed);
    }
}

#[derive(Debug)]
struct Mapping {
    start: NonNull<u8>,
    bytes: usize,
}

// SAFETY: the mapping belongs to the process, not to a thread, and this type never touches it.
unsafe impl Send for Mapping {}
// SAFETY: as above.
unsafe impl Sync for Mapping {}

impl Mapping {
    fn new(bytes: usize, access: ProtFlags, file: Option<BorrowedFd<'_>>) -> io::Result<Self> {
        let anywhere = ptr::null_mut();
        // SAFETY: the kernel picks the address, so no existing mapping is replaced.
        let start = unsafe {
            match file {
                Some(file) => mm::mmap(anywhere, bytes, access, MapFlags::SHARED, file, 0),
                None => mm::mmap_anonymous(anywhere, bytes, access, MapFlags::PRIVATE),
            }
        }?;
        let start = NonNull::new(start.cast()).ok_or(io::ErrorKind::AddrNotAvailable)?;
        Ok(Self { start, bytes })
    }

    fn advise(&self, advice: Advice) -> io::Result<()> {
        // SAFETY: the range is this mapping, and no advice that is given here changes its bytes.
        Ok(unsafe { mm::madvise(self.start.as_ptr().cast(), self.bytes, advice) }?)
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: this is the mapping that `new` made, and every borrow of it has ended.
        let _ = unsafe { mm::munmap(self.start.as_ptr().cast(), self.bytes) };
    }
}

/// Whole pages that only this process can write, and that start as zeros.
#[derive(Debug)]
pub(crate) struct Pages {
    id: u64,
    mapping: Mapping,
    file: Option<(OwnedFd, Counted)>,
    _counted: Counted,
}

impl Pages {
    /// Without a descriptor to spare, or a kernel that can seal it, the pages have no file.
    pub(super) fn new(bytes: usize, wants_file: bool) -> Option<Self> {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        let counted = Counted::take(&MAPPINGS, MAX_MAPPINGS)?;
        let bytes = bytes.checked_next_multiple_of(rustix::param::page_size())?;
        let descriptors = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
        let files = if wants_file { (descriptors / DESCRIPTOR_SHARE) as usize } else { 0 };
        let shared = Counted::take(&FILES, files)
            .and_then(|counted| Some((map_sealed_file(bytes).ok()?, counted)));
        let (mapping, file) = match shared {
            Some(((mapping, file), counted)) => (mapping, Some((file, counted))),
            None => (Mapping::new(bytes, ProtFlags::READ | ProtFlags::WRITE, None).ok()?, None),
        };
        // A child could write to a shared mapping, and would move a private one off a device.
        mapping.advise(Advice::LinuxDontFork).ok()?;
        let id = NEXT_ID.fetch_add(1, Ordering::Relaxed);
        Some(Self { id, mapping, file, _counted: counted })
    }

    /// No other pages of this process ever have the same.
    pub(crate) fn id(&self) -> u64 {
        self.id
    }

    pub(crate) fn start(&self) -> *mut u8 {
        self.mapping.start.as_ptr()
    }

    pub(crate) fn bytes(&self) -> usize {
        self.mapping.bytes
    }

    /// Whoever is given this can read the pages for ever, and can never write them.
    pub(super) fn file(&self) -> Option<BorrowedFd<'_>> {
        self.file.as_ref().map(|(file, _)| file.as_fd())
    }
}

/// The mapping that is made before the seals is the only one that will ever be writable.
fn map_sealed_file(bytes: usize) -> io::Result<(Mapping, OwnedFd)> {
    let flags = MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING;
    let file = fs::memfd_create("weir-attachment", flags)?;
    fs::ftruncate(&file, bytes as u64)?;
    let mapping = Mapping::new(bytes, ProtFlags::READ | ProtFlags::WRITE, Some(file.as_fd()))?;
    let seals = SealFlags::SHRINK | SealFlags::GROW | SealFlags::FUTURE_WRITE | SealFlags::SEAL;
    fs::fcntl_add_seals(&file, seals)?;
    Ok((mapping, file))
}

/// A peer's pages. It can write them at any time, so they are only ever copied.
#[derive(Debug)]
pub(crate) struct PeerPages(Mapping);

impl PeerPages {
    /// Refuses a file of more than `max_bytes`, or one whose pages could vanish under a reader.
    pub(crate) fn map(file: OwnedFd, max_bytes: usize) -> io::Result<Self> {
        let bytes = super::super::region::sealed_size(&file).filter(|&bytes| bytes <= max_bytes);
        let bytes = bytes.ok_or_else(|| {
            io::Error::other("a lent buffer is not a sealed memfd of a size that was asked for")
        })?;
        Mapping::new(bytes, ProtFlags::READ, Some(file.as_fd())).map(Self)
    }

    pub(super) fn start(&self) -> *const u8 {
        self.0.start.as_ptr()
    }

    pub(crate) fn bytes(&self) -> usize {
        self.0.bytes
    }
}

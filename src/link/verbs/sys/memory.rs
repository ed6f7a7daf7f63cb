//! Memory that a device may use.

use std::ffi::c_void;
use std::sync::Arc;
use std::{io, ptr};

use rustix::mm::{self, Advice, MapFlags, ProtFlags};

use super::{Device, Handle, check_destroyed};
use crate::link::verbs::VerbsError;
use crate::link::verbs::bindings::*;

/// A protection domain.
pub(crate) struct Domain {
    pub(super) device: Arc<Device>,
    pub(super) handle: Handle<ibv_pd>,
}

impl Domain {
    pub(crate) fn new(device: &Arc<Device>) -> Result<Self, VerbsError> {
        // SAFETY: the context is open.
        let domain = unsafe { (device.library.ibv_alloc_pd)(device.context.get()) };
        Ok(Self { handle: Handle::new("ibv_alloc_pd", domain)?, device: device.clone() })
    }
}

impl Drop for Domain {
    fn drop(&mut self) {
        // SAFETY: everything in the domain held it alive, and so is gone.
        let code = unsafe { (self.device.library.ibv_dealloc_pd)(self.handle.get()) };
        check_destroyed("ibv_dealloc_pd", code);
    }
}

/// Some bytes, as a work request names them.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Segment {
    pub(crate) start: *mut u8,
    pub(crate) length: u32,
    /// The region's local key. An inline send needs none.
    pub(crate) key: u32,
}

/// Registered pages, to which no peer has any access.
pub(crate) struct Region {
    domain: Arc<Domain>,
    handle: Handle<ibv_mr>,
    key: u32,
    pages: Pages,
}

impl Region {
    /// Registers zeroed memory. The device can write to it only if it is `for_receiving`.
    pub(crate) fn new(
        domain: &Arc<Domain>,
        bytes: usize,
        for_receiving: bool,
    ) -> Result<Self, VerbsError> {
        let pages = Pages::map(bytes)?;
        let access = if for_receiving { IBV_ACCESS_LOCAL_WRITE as i32 } else { 0 };
        let register = domain.device.library.ibv_reg_mr;
        // SAFETY: the domain is alive, and the pages stay mapped until they are deregistered.
        let region = unsafe { register(domain.handle.get(), pages.start.get(), bytes, access) };
        let handle = Handle::new("ibv_reg_mr", region)?;
        // SAFETY: the region was just made.
        let key = unsafe { (*handle.get()).lkey };
        Ok(Self { domain: domain.clone(), handle, key, pages })
    }

    pub(crate) fn segment(&self, offset: usize, length: usize) -> Segment {
        assert!(offset + length <= self.pages.bytes);
        let start = self.pages.start.get().cast::<u8>().wrapping_add(offset);
        Segment { start, length: length as u32, key: self.key }
    }
}

impl Drop for Region {
    fn drop(&mut self) {
        // SAFETY: the region is alive. Work that still names it fails without touching it.
        let code = unsafe { (self.domain.device.library.ibv_dereg_mr)(self.handle.get()) };
        // Even if this fails the pages can be unmapped: the kernel keeps pinned ones out of use.
        check_destroyed("ibv_dereg_mr", code);
    }
}

/// An anonymous mapping. The heap would share its first and last pages with other data.
struct Pages {
    start: Handle<c_void>,
    bytes: usize,
}

impl Pages {
    fn map(bytes: usize) -> Result<Self, VerbsError> {
        let failed = |call| move |errno| VerbsError::Call { call, cause: io::Error::from(errno) };
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: the kernel picks an address that is not in use.
        let start =
            unsafe { mm::mmap_anonymous(ptr::null_mut(), bytes, access, MapFlags::PRIVATE) };
        let pages = Self { start: Handle::new("mmap", start.map_err(failed("mmap"))?)?, bytes };
        // After a fork on an older kernel, copy-on-write would move us off the device's pages.
        // SAFETY: the range is this mapping, and the advice changes nothing in this process.
        unsafe { mm::madvise(pages.start.get(), bytes, Advice::LinuxDontFork) }
            .map_err(failed("madvise"))?;
        Ok(pages)
    }
}

impl Drop for Pages {
    fn drop(&mut self) {
        // SAFETY: the range is this mapping, and nothing borrows it any more.
        let _ = unsafe { mm::munmap(self.start.get(), self.bytes) };
    }
}

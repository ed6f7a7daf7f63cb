//! Keeps threads, devices and memory on one NUMA node.

use std::ffi::{c_uint, c_ulong, c_void};
use std::path::Path;
use std::ptr;

use super::sysfs::read_sysfs;

/// The node of the CPU that this thread is running on.
pub(crate) fn current_node() -> Option<u32> {
    let (mut cpu, mut node): (c_uint, c_uint) = (0, 0);
    // SAFETY: both results are valid for writes, and the third argument is unused.
    let code =
        unsafe { libc::syscall(libc::SYS_getcpu, &mut cpu, &mut node, ptr::null::<c_void>()) };
    (code == 0).then_some(node)
}

/// The node of a device, on a host that has several.
pub(super) fn node_of(device: &str) -> Option<u32> {
    let node = read_sysfs(&format!("infiniband/{device}/device/numa_node"))?.parse().ok();
    node.filter(|_| Path::new("/sys/devices/system/node/node1").exists())
}

/// Asks that a mapping's pages come from `node`. Where that is not allowed, they come from anywhere.
pub(super) fn prefer_node(start: *mut c_void, bytes: usize, node: u32) {
    let Some(mask) = c_ulong::checked_shl(1, node) else { return };
    let (mode, bits) = (libc::MPOL_PREFERRED as c_ulong, c_ulong::from(c_ulong::BITS) + 1);
    // SAFETY: the kernel reads one word of the mask, and the policy changes no page's contents.
    unsafe { libc::syscall(libc::SYS_mbind, start, bytes, mode, &mask, bits, 0 as c_ulong) };
}

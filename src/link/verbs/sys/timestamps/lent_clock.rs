//! Soft-RoCE has extended queues but no clock. For tests, this gives it one in front of its own queues.

use std::cell::Cell;

use super::*;

/// Each reading is this much later than the last.
pub(crate) const STEP_NANOS: u32 = 1000;
const KILOHERTZ: u64 = 156_000;

type Create = unsafe extern "C" fn(*mut ibv_context, *mut ibv_cq_init_attr_ex) -> *mut ibv_cq_ex;
thread_local! {
    static CREATE: Cell<Option<Create>> = const { Cell::new(None) };
    static END: Cell<Entry<()>> = const { Cell::new(None) };
    static HAS_ENTRY: Cell<bool> = const { Cell::new(true) };
    static TICKS: Cell<u64> = const { Cell::new(0) };
}

pub(crate) fn install(device: &Device) {
    assert!(DeviceClock::of(device).is_none());
    // SAFETY: the context is open, and no other thread has it yet.
    let extension = unsafe { &mut *extension(device).unwrap() };
    extension.query_device_ex = Some(query);
    CREATE.set(extension.create_cq_ex.replace(create));
}

unsafe extern "C" fn query(
    _: *mut ibv_context,
    _: *const c_void,
    out: *mut ibv_device_attr_ex,
    _: usize,
) -> c_int {
    // SAFETY: the caller has passed whole attributes.
    unsafe { ((*out).hca_core_clock, (*out).completion_timestamp_mask) = (KILOHERTZ, u64::MAX) };
    0
}

unsafe extern "C" fn create(
    context: *mut ibv_context,
    attributes: *mut ibv_cq_init_attr_ex,
) -> *mut ibv_cq_ex {
    // SAFETY: the arguments are those of the driver's own function, whose queue nobody has yet.
    unsafe {
        (*attributes).wc_flags ^= u64::from(IBV_WC_EX_WITH_COMPLETION_TIMESTAMP);
        let queue = CREATE.get().unwrap()(context, attributes);
        END.set(queue.as_mut().unwrap().end_poll.replace(end));
        (*queue).next_poll = Some(next);
        (*queue).read_completion_ts = Some(timestamp);
        queue
    }
}

/// The driver's own ends the poll when it finds nothing, which the manual leaves to the caller.
unsafe extern "C" fn next(queue: *mut ibv_cq_ex) -> c_int {
    // SAFETY: a poll has started.
    let code = unsafe {
        END.get().unwrap()(queue);
        (*queue).start_poll.unwrap()(queue, &mut ibv_poll_cq_attr { comp_mask: 0 })
    };
    HAS_ENTRY.set(code == 0);
    code
}

unsafe extern "C" fn end(queue: *mut ibv_cq_ex) {
    if HAS_ENTRY.replace(true) {
        // SAFETY: the driver's own poll is under way.
        unsafe { END.get().unwrap()(queue) }
    }
}

unsafe extern "C" fn timestamp(_: *mut ibv_cq_ex) -> u64 {
    TICKS.replace(TICKS.get() + KILOHERTZ * u64::from(STEP_NANOS) / 1_000_000)
}

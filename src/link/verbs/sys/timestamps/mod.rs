//! Completion queues whose entries carry the time at which the device wrote them.
//!
//! They are reached through the extended verbs, which the header defines inline. Its two structures
//! are written out here, because generated ones would hold for one architecture and one release only.

use std::ffi::{c_int, c_uint, c_void};
use std::{io, mem, ptr};

use super::{Device, Handle};
use crate::link::verbs::VerbsError;
use crate::link::verbs::bindings::*;
use crate::link::verbs::tracker::Completion;

type Entry<T> = Option<unsafe extern "C" fn(*mut ibv_cq_ex) -> T>;

/// The end of `struct verbs_context`, which lies just before its `ibv_context` and grows at the front.
#[repr(C)]
struct Extension {
    create_cq_ex:
        Option<unsafe extern "C" fn(*mut ibv_context, *mut ibv_cq_init_attr_ex) -> *mut ibv_cq_ex>,
    _private: *mut c_void,
    query_device_ex: Option<
        unsafe extern "C" fn(
            *mut ibv_context,
            *const c_void,
            *mut ibv_device_attr_ex,
            usize,
        ) -> c_int,
    >,
    _other_entries: [*mut c_void; 10],
    _placeholder: u64,
    /// Of the whole structure, with the `ibv_context`.
    size: usize,
}

/// As far as it is read. It begins as an `ibv_cq` does.
#[repr(C)]
#[allow(non_camel_case_types)]
struct ibv_cq_ex {
    _context_channel_and_cookie: [*mut c_void; 3],
    _handle_and_entries: [u32; 2],
    _mutex: libc::pthread_mutex_t,
    _condition: libc::pthread_cond_t,
    _events_and_mask: [u32; 3],
    status: ibv_wc_status,
    wr_id: u64,
    start_poll: Option<unsafe extern "C" fn(*mut ibv_cq_ex, *mut ibv_poll_cq_attr) -> c_int>,
    next_poll: Entry<c_int>,
    end_poll: Entry<()>,
    _read_opcode_and_vendor_err: [*mut c_void; 2],
    read_byte_len: Entry<u32>,
    read_imm_data: Entry<u32>,
    read_qp_num: Entry<u32>,
    _read_src_qp: *mut c_void,
    read_wc_flags: Entry<c_uint>,
    _read_source: [*mut c_void; 3],
    read_completion_ts: Entry<u64>,
}

/// None if the driver has no extended verbs.
fn extension(device: &Device) -> Option<*mut Extension> {
    let context = device.context.get();
    // Its last field follows a mutex, whose size the bindings have for one architecture only.
    let mark = mem::offset_of!(ibv_context, mutex) + size_of::<libc::pthread_mutex_t>();
    // SAFETY: the context is open. That field says whether it ends a `verbs_context`, whose last
    // field before it is the size, and the size says how far back that reaches.
    unsafe {
        let words = context.cast::<usize>();
        let is_extended = *words.byte_add(mark) == usize::MAX
            && *words.sub(1) >= size_of::<Extension>() + mark + size_of::<usize>();
        is_extended.then(|| context.cast::<Extension>().sub(1))
    }
}

/// The clock with which a device stamps its completions.
#[derive(Clone, Copy, Debug)]
pub(super) struct DeviceClock {
    kilohertz: u64,
    mask: u64,
}

impl DeviceClock {
    fn of(device: &Device) -> Option<Self> {
        // SAFETY: the extension lives as long as the open context. The attributes are plain data,
        // and the driver is told their size.
        let (code, attributes) = unsafe {
            let query = (*extension(device)?).query_device_ex?;
            let mut attributes: ibv_device_attr_ex = mem::zeroed();
            let size = size_of_val(&attributes);
            (query(device.context.get(), ptr::null(), &mut attributes, size), attributes)
        };
        let (kilohertz, mask) = (attributes.hca_core_clock, attributes.completion_timestamp_mask);
        (code == 0 && kilohertz > 0 && mask > 0).then_some(Self { kilohertz, mask })
    }

    /// Makes a queue that stamps its entries, if the device can. It is destroyed as any other is.
    pub(super) fn create_queue(
        device: &Device,
        entries: u32,
        channel: *mut ibv_comp_channel,
    ) -> Option<(Handle<ibv_cq>, Self)> {
        let clock = Self::of(device)?;
        let flags = IBV_WC_EX_WITH_BYTE_LEN
            | IBV_WC_EX_WITH_IMM
            | IBV_WC_EX_WITH_QP_NUM
            | IBV_WC_EX_WITH_COMPLETION_TIMESTAMP;
        // SAFETY: the context is open and the channel is alive. The attributes are plain data.
        let queue = unsafe {
            let (cqe, wc_flags) = (entries, c_uint::into(flags));
            let comp_vector = device.next_vector();
            let mut attributes =
                ibv_cq_init_attr_ex { cqe, channel, comp_vector, wc_flags, ..mem::zeroed() };
            (*extension(device)?).create_cq_ex?(device.context.get(), &mut attributes)
        };
        Some((Handle::new("ibv_create_cq_ex", queue.cast()).ok()?, clock))
    }

    /// The low bits of a reading in nanoseconds. They jump when the device's counter wraps.
    fn nanos(self, ticks: u64) -> u32 {
        (u128::from(ticks & self.mask) * 1_000_000 / u128::from(self.kilohertz)) as u32
    }

    /// Appends up to `most` completions, which is at least one.
    ///
    /// # Safety
    ///
    /// [`Self::create_queue`] has made `queue`, and it is alive.
    pub(super) unsafe fn poll(
        self,
        queue: *mut ibv_cq,
        most: usize,
        completions: &mut Vec<Completion>,
    ) -> Result<(), VerbsError> {
        const CALL: &str = "ibv_start_poll";
        let queue = queue.cast::<ibv_cq_ex>();
        // SAFETY: the queue is an extended one, whose entry points never change.
        let entries = unsafe {
            let ibv_cq_ex { start_poll, next_poll, end_poll, .. } = *queue;
            let ibv_cq_ex { read_byte_len, read_qp_num, read_completion_ts, .. } = *queue;
            let ibv_cq_ex { read_wc_flags, read_imm_data, .. } = *queue;
            (
                start_poll.zip(next_poll).zip(end_poll),
                read_byte_len.zip(read_qp_num).zip(read_completion_ts),
                read_wc_flags.zip(read_imm_data),
            )
        };
        let ((start, next), end) = super::operation(CALL, entries.0)?;
        let ((length, queue_pair), timestamp) = super::operation(CALL, entries.1)?;
        let (flags, immediate) = super::operation(CALL, entries.2)?;

        // SAFETY: a poll that has started is always ended, and no other. An entry is read only after
        // a call has moved to one. A failed entry has only its identifier, status and queue pair.
        let code = unsafe {
            let mut code = start(queue, &mut ibv_poll_cq_attr { comp_mask: 0 });
            let (has_started, limit) = (code == 0, completions.len() + most);
            while code == 0 {
                let entry =
                    Completion::new((*queue).wr_id, (*queue).status, queue_pair(queue), || {
                        (
                            length(queue),
                            (flags(queue) & IBV_WC_WITH_IMM != 0).then(|| immediate(queue)),
                        )
                    });
                let timestamp = entry.outcome.is_ok().then(|| self.nanos(timestamp(queue)));
                completions.push(Completion { timestamp, ..entry });
                if completions.len() >= limit {
                    break;
                }
                code = next(queue);
            }
            if has_started {
                end(queue);
            }
            code
        };
        match code {
            0 | libc::ENOENT => Ok(()),
            _ => Err(VerbsError::Call {
                call: CALL,
                cause: io::Error::from_raw_os_error(code.abs()),
            }),
        }
    }
}

#[cfg(test)]
pub(crate) mod lent_clock;

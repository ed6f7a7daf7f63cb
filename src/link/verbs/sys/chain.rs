//! Linked lists of work requests, which are kept between posts so that few fields need writing.

use std::ffi::c_int;
use std::{mem, ptr};

use super::{Segment, check};
use crate::link::verbs::VerbsError;
use crate::link::verbs::bindings::*;
use crate::link::verbs::tracker::Work;

#[derive(Clone, Copy, Debug)]
pub(crate) struct SendRequest {
    pub(crate) work: Work,
    /// It may be empty.
    pub(crate) segment: Segment,
    pub(crate) immediate: Option<u32>,
    /// Makes it a write to this address and remote key. It must then have immediate data.
    pub(crate) target: Option<(u64, u32)>,
    /// It wakes a receiver that has asked to be woken only by such packets.
    pub(crate) solicited: bool,
    pub(crate) inline: bool,
    pub(crate) signalled: bool,
}

/// A work request that is plain data.
pub(super) trait Request: Copy {
    /// Its fields for the next request and for its scatter list.
    fn links(&mut self) -> (&mut *mut Self, &mut *mut ibv_sge);
}

impl Request for ibv_send_wr {
    #[inline]
    fn links(&mut self) -> (&mut *mut Self, &mut *mut ibv_sge) {
        (&mut self.next, &mut self.sg_list)
    }
}

impl Request for ibv_recv_wr {
    #[inline]
    fn links(&mut self) -> (&mut *mut Self, &mut *mut ibv_sge) {
        (&mut self.next, &mut self.sg_list)
    }
}

/// The first `len` entries are in use. Each points to its own segment, and to the next entry.
pub(super) struct List<R> {
    entries: Vec<(R, ibv_sge)>,
    len: usize,
}

impl<R> Default for List<R> {
    fn default() -> Self {
        Self { entries: Vec::new(), len: 0 }
    }
}

impl<R: Request> List<R> {
    #[inline(always)]
    fn push(&mut self, segment: Segment) -> &mut R {
        if self.len == self.entries.len() {
            self.grow();
        }
        let (request, entry) = &mut self.entries[self.len];
        self.len += 1;
        let addr = segment.start.expose_provenance() as u64;
        *entry = ibv_sge { addr, length: segment.length, lkey: segment.key };
        request
    }

    #[cold]
    fn grow(&mut self) {
        // SAFETY: both structures are plain data.
        self.entries.resize((2 * self.len).max(8), unsafe { mem::zeroed() });
        let mut next = ptr::null_mut();
        for (request, entry) in self.entries.iter_mut().rev() {
            let links = request.links();
            (*links.0, *links.1) = (next, entry);
            next = request;
        }
    }

    /// Gives `post` the list, unless that is empty, and empties it.
    #[inline]
    pub(super) fn post(
        &mut self,
        call: &'static str,
        post: impl FnOnce(*mut R, &mut *mut R) -> c_int,
    ) -> Result<(), VerbsError> {
        let Some(last) = mem::take(&mut self.len).checked_sub(1) else { return Ok(()) };
        let next = mem::replace(self.entries[last].0.links().0, ptr::null_mut());
        let code = post(&raw mut self.entries[0].0, &mut ptr::null_mut());
        *self.entries[last].0.links().0 = next;
        check(call, code)
    }
}

/// The work that is about to be posted.
#[derive(Default)]
pub(crate) struct Chain {
    pub(super) sends: List<ibv_send_wr>,
    pub(super) receives: List<ibv_recv_wr>,
}

// SAFETY: its pointers are to its own heap, or to buffers that only a post follows them into.
unsafe impl Send for Chain {}

impl Chain {
    #[inline(always)]
    pub(crate) fn push_send(&mut self, send: SendRequest) {
        let flag = |wanted, flag| if wanted { flag } else { 0 };
        let request = self.sends.push(send.segment);
        request.wr_id = send.work.id();
        // To an mlx5, an entry of no length means one of 2 GiB.
        request.num_sge = (send.segment.length > 0).into();
        request.opcode = send.immediate.map_or(IBV_WR_SEND, |_| IBV_WR_SEND_WITH_IMM);
        request.__bindgen_anon_1.imm_data = send.immediate.unwrap_or(0).to_be();
        request.send_flags = flag(send.inline, IBV_SEND_INLINE)
            | flag(send.signalled, IBV_SEND_SIGNALED)
            | flag(send.solicited, IBV_SEND_SOLICITED);
        if let Some((remote_addr, rkey)) = send.target {
            request.opcode = IBV_WR_RDMA_WRITE_WITH_IMM;
            request.wr.rdma = ibv_send_wr__bindgen_ty_2__bindgen_ty_1 { remote_addr, rkey };
        }
    }

    pub(crate) fn send_count(&self) -> usize {
        self.sends.len
    }

    /// Has the newest send ask for a completion.
    pub(crate) fn signal_last(&mut self) {
        if let Some((last, _)) = self.sends.entries[..self.sends.len].last_mut() {
            last.send_flags |= IBV_SEND_SIGNALED;
        }
    }

    /// Takes the immediate data from the newest send, a write, so that its target gets no completion.
    #[inline(always)]
    pub(crate) fn silence_last_write(&mut self) {
        let (last, _) = &mut self.sends.entries[self.sends.len - 1];
        last.opcode = IBV_WR_RDMA_WRITE;
        last.send_flags &= !IBV_SEND_SOLICITED;
    }

    #[inline(always)]
    pub(super) fn push_receives(&mut self, buffers: impl Iterator<Item = (Work, Segment)>) {
        for (work, segment) in buffers {
            let request = self.receives.push(segment);
            (request.wr_id, request.num_sge) = (work.id(), 1);
        }
    }
}

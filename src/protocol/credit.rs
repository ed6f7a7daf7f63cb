//! Quota on the short lane of one connection, counted in packets.
//!
//! Every packet states a cumulative limit. When there is nothing to carry it on, it goes in a
//! credit-only packet, which has one slot of its own, freed by the header of any later packet from
//! the other side. That cannot deadlock: a credit-only packet always raises the limit, so whoever
//! owes the acknowledgement has a credit to send it with.

use super::error::Violation;
use super::wire::PacketHeader;

/// What even an idle peer may send: one packet of data, and one for which it has control frames.
pub(super) const MIN_ALLOWANCE: u32 = 2;
/// A limit further ahead than this has in fact moved backwards.
pub(super) const MAX_ALLOWANCE: u32 = 1 << 16;

#[derive(Debug)]
pub(super) struct Credit {
    /// What the peer is topped up to.
    allowance: u32,
    sent: u32,
    send_limit: u32,
    received: u32,
    receive_limit: u32,
    credits_sent: u16,
    credit_slot_free: bool,
    credits_seen: u16,
    owes_acknowledgement: bool,
}

impl Credit {
    pub(super) fn new() -> Self {
        Self {
            allowance: MIN_ALLOWANCE,
            sent: 0,
            send_limit: MIN_ALLOWANCE,
            received: 0,
            receive_limit: MIN_ALLOWANCE,
            credits_sent: 0,
            credit_slot_free: true,
            credits_seen: 0,
            owes_acknowledgement: false,
        }
    }

    pub(super) fn set_allowance(&mut self, allowance: u32) {
        self.allowance = allowance;
    }

    /// Packets that this end may send.
    pub(super) fn available(&self) -> u32 {
        self.send_limit.wrapping_sub(self.sent)
    }

    /// Packets that the peer may send, or has on their way.
    pub(super) fn lent(&self) -> u32 {
        self.receive_limit.wrapping_sub(self.received)
    }

    /// The receive slots that the peer could fill, with that of the credit-only packet.
    pub(super) fn slots(&self) -> u32 {
        self.lent() + 1
    }

    /// The most that the peer has, or is about to be topped up to.
    pub(super) fn most_lent(&self) -> u32 {
        self.allowance.max(self.lent())
    }

    /// The last credit is kept for control, unless the peer needs to hear from this end before it
    /// can send more.
    #[inline]
    pub(super) fn admits_data(&self) -> bool {
        self.available() > u32::from(!self.owes_acknowledgement)
    }

    #[inline]
    pub(super) fn credit_only_is_due(&self) -> bool {
        self.credit_slot_free && self.lent() <= self.allowance / 2
    }

    #[inline]
    pub(super) fn handle_header(&mut self, header: PacketHeader) -> Result<(), Violation> {
        if header.credit_only {
            if std::mem::replace(&mut self.owes_acknowledgement, true) {
                return Err(Violation::QuotaExceeded);
            }
            self.credits_seen = self.credits_seen.wrapping_add(1);
        } else {
            self.take_back(1)?;
        }
        let available = header.limit.wrapping_sub(self.sent);
        if available < self.available() || available > MAX_ALLOWANCE {
            return Err(Violation::BadCredit);
        }
        self.send_limit = header.limit;
        self.credit_slot_free |= header.credits_seen == self.credits_sent;
        Ok(())
    }

    /// Counts credits that the peer has used or returned.
    #[inline]
    pub(super) fn take_back(&mut self, credits: u32) -> Result<(), Violation> {
        if credits > self.lent() {
            return Err(Violation::QuotaExceeded);
        }
        self.received = self.received.wrapping_add(credits);
        Ok(())
    }

    /// What a recall can have back.
    pub(super) fn surplus(&self) -> u32 {
        self.available().saturating_sub(MIN_ALLOWANCE)
    }

    pub(super) fn give_up(&mut self, credits: u32) {
        self.sent = self.sent.wrapping_add(credits);
    }

    /// Spends a credit on a packet of frames, and tops the peer up to its allowance.
    #[inline]
    pub(super) fn send_frames(&mut self, has_data: bool) -> PacketHeader {
        debug_assert!(self.available() > 0);
        self.sent = self.sent.wrapping_add(1);
        let exhausted = has_data && self.available() <= 1;
        PacketHeader { has_data, exhausted, ..self.header() }
    }

    pub(super) fn send_credit_only(&mut self) -> PacketHeader {
        debug_assert!(self.credit_only_is_due());
        self.credits_sent = self.credits_sent.wrapping_add(1);
        self.credit_slot_free = false;
        PacketHeader { credit_only: true, ..self.header() }
    }

    #[inline]
    fn header(&mut self) -> PacketHeader {
        self.receive_limit = self.received.wrapping_add(self.most_lent());
        self.owes_acknowledgement = false;
        PacketHeader {
            credits_seen: self.credits_seen,
            limit: self.receive_limit,
            ..PacketHeader::default()
        }
    }
}

//! Encrypts and authenticates one connection's packets. `docs/wire-format.md` specifies how.
//!
//! A lane loses nothing and keeps its order, so a packet's number is never sent. One that is
//! replayed, moved or left out meets the wrong nonce, and fails as an altered one does.

use ring::aead::{Aad, Algorithm, LessSafeKey, NONCE_LEN, Nonce, UnboundKey};
use ring::hkdf::{HKDF_SHA256, KeyType, Prk};

use super::error::Forged;
use crate::units::{Lane, TAG_BYTES};

/// A packet's flags and its key epoch, which are authenticated but stay readable.
const CLEAR_BYTES: usize = 2;
const EPOCH: usize = 1;

/// A packet counts as the TLS records that it would fill.
const RECORD_BYTES: usize = 16 << 10;
/// A key protects this many. RFC 8446, section 5.5, allows AES-GCM 2^24.5.
const RECORDS_PER_KEY: u32 = 1 << 23;
/// The first key goes early, so that a fault in rotation shows at once and not after hours.
const RECORDS_OF_FIRST_KEY: u32 = 256;

pub(crate) type Secret = [u8; 32];

/// The keys of one end of a connection, by [`Lane::index`].
pub(crate) struct Seal {
    sending: [Key; 2],
    records_left: [u32; 2],
    receiving: [Key; 2],
}

impl Seal {
    pub(crate) fn new(
        algorithm: &'static Algorithm,
        sending: [Secret; 2],
        receiving: [Secret; 2],
    ) -> Self {
        let first_key = |secret| Key::new(algorithm, &secret, 0);
        Self {
            sending: sending.map(first_key),
            records_left: [RECORDS_OF_FIRST_KEY; 2],
            receiving: receiving.map(first_key),
        }
    }

    /// Encrypts a packet, which has at least its header, and appends the tag.
    pub(super) fn seal(&mut self, lane: Lane, packet: &mut Vec<u8>) {
        let (key, left) = (&mut self.sending[lane.index()], &mut self.records_left[lane.index()]);
        let records = packet.len().div_ceil(RECORD_BYTES) as u32;
        if records > *left {
            (*key, *left) = (key.successor(), RECORDS_PER_KEY);
        }
        *left -= records;
        packet[EPOCH] = key.epoch;
        let (clear, rest) = packet.split_at_mut(CLEAR_BYTES);
        let nonce = key.next_nonce();
        let tag = key.aead.seal_in_place_separate_tag(nonce, Aad::from(clear), rest);
        packet.extend_from_slice(tag.expect("a packet is far below the AEAD's limit").as_ref());
    }

    /// Leaves the packet as it was before `seal`. After a failure the lane is of no more use.
    pub(super) fn open(&mut self, lane: Lane, packet: &mut Vec<u8>) -> Result<(), Forged> {
        if packet.len() < CLEAR_BYTES + TAG_BYTES {
            return Err(Forged(lane));
        }
        let key = &mut self.receiving[lane.index()];
        if packet[EPOCH] == key.epoch.wrapping_add(1) {
            *key = key.successor();
        }
        let (clear, rest) = packet.split_at_mut(CLEAR_BYTES);
        let nonce = key.next_nonce();
        key.aead.open_in_place(nonce, Aad::from(clear), rest).map_err(|_| Forged(lane))?;
        packet[EPOCH] = 0;
        packet.truncate(packet.len() - TAG_BYTES);
        Ok(())
    }
}

/// One epoch of one lane in one direction. It keeps nothing from which earlier ones follow.
struct Key {
    aead: LessSafeKey,
    iv: [u8; NONCE_LEN],
    /// Packets so far in all epochs, or else the end of one could be left out unnoticed.
    count: u64,
    epoch: u8,
    next_secret: Secret,
}

impl Key {
    fn new(algorithm: &'static Algorithm, secret: &Secret, epoch: u8) -> Self {
        let secret = Prk::new_less_safe(HKDF_SHA256, secret);
        let key = secret.expand(&[b"weir key"], algorithm).expect("a key is short");
        Self {
            aead: LessSafeKey::new(UnboundKey::from(key)),
            iv: expand(&secret, b"weir iv"),
            count: 0,
            epoch,
            next_secret: expand(&secret, b"weir next"),
        }
    }

    #[cold]
    fn successor(&self) -> Self {
        let next = Self::new(self.aead.algorithm(), &self.next_secret, self.epoch.wrapping_add(1));
        Self { count: self.count, ..next }
    }

    fn next_nonce(&mut self) -> Nonce {
        let mut nonce = self.iv;
        nonce.iter_mut().zip(self.count.to_le_bytes()).for_each(|(byte, count)| *byte ^= count);
        self.count += 1;
        Nonce::assume_unique_for_key(nonce)
    }
}

fn expand<const N: usize>(secret: &Prk, label: &[u8]) -> [u8; N] {
    struct Length(usize);

    impl KeyType for Length {
        fn len(&self) -> usize {
            self.0
        }
    }

    let mut bytes = [0; N];
    let filled = secret.expand(&[label], Length(N)).and_then(|okm| okm.fill(&mut bytes));
    filled.expect("the length is that of the buffer, and short");
    bytes
}

#[cfg(test)]
mod tests;

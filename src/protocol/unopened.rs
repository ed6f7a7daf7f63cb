//! Encrypted chunks that have landed in their item. The protocol lends the item's memory out, so that
//! they can be opened in place while it serves other connections.

use super::event::TransferKey;
use crate::link::sealing::{Forged, SealedBody};

/// An item's latest chunks, and the buffers that end with them.
#[derive(Debug)]
pub(crate) struct Unopened {
    pub(super) key: TransferKey,
    /// Oldest first. No chunk spans two.
    pub(super) pieces: Vec<Vec<u8>>,
    /// It follows the pieces, and takes the item's next chunk.
    pub(super) buffer: Vec<u8>,
    pub(super) bodies: Vec<SealedBody>,
}

impl Unopened {
    /// Opens every chunk, and so makes this fit to be given back.
    pub(crate) fn open(&mut self) -> Result<(), Forged> {
        let (mut earlier, mut rest) = (self.pieces.iter_mut().rev(), &mut self.buffer[..]);
        for body in self.bodies.drain(..).rev() {
            if rest.is_empty() {
                rest = earlier.next().map(Vec::as_mut_slice).unwrap_or_default();
            }
            rest = body.open(rest)?;
        }
        Ok(())
    }
}

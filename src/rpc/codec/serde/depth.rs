//! How deeply a serde value may nest. serde recurses for each level, and so does dropping the value.

/// Each struct, tuple, sequence, map, `Some` and enum variant with fields is one level.
const MAX_LEVELS: u32 = 256;
/// Half of the stack that Rust and tokio give a thread.
const MAX_STACK_BYTES: usize = 1 << 20;
/// Ordinary messages stay above this level, and so never measure the stack.
const FIRST_MEASURED_LEVEL: u32 = 8;

/// How far a walk has gone into one message.
#[derive(Clone, Copy)]
pub(super) struct Depth {
    level: u32,
    /// Where the stack was at [`FIRST_MEASURED_LEVEL`].
    stack_start: usize,
}

#[derive(Debug, thiserror::Error)]
pub(super) enum TooDeep {
    #[error("it is nested more than {MAX_LEVELS} levels deep")]
    Levels,
    #[error("it is nested {0} levels deep, which for this type takes more than 1 MiB of stack")]
    Stack(u32),
}

impl Depth {
    pub(super) const TOP: Self = Self { level: 0, stack_start: 0 };

    /// Goes one level down, if that is allowed.
    #[inline]
    pub(super) fn descend(self) -> Result<Self, TooDeep> {
        let below = Self { level: self.level + 1, ..self };
        if below.level < FIRST_MEASURED_LEVEL { Ok(below) } else { below.check() }
    }

    /// A count of levels is not enough, since one level of a large type can take many kilobytes.
    /// This is never inlined, so that each measurement is of the same variable in the same frame.
    #[inline(never)]
    fn check(self) -> Result<Self, TooDeep> {
        let marker = 0_u8;
        let here = std::ptr::from_ref(std::hint::black_box(&marker)).addr();
        match self.level {
            FIRST_MEASURED_LEVEL => Ok(Self { stack_start: here, ..self }),
            level if level > MAX_LEVELS => Err(TooDeep::Levels),
            level if self.stack_start.abs_diff(here) > MAX_STACK_BYTES => {
                Err(TooDeep::Stack(level))
            }
            _ => Ok(self),
        }
    }
}

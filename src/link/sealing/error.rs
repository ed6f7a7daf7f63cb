use crate::units::Lane;

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error(
    "a packet on the {0} lane failed authentication: \
     it was altered, cut short, replayed or reordered on its way"
)]
pub(crate) struct Forged(pub(super) Lane);

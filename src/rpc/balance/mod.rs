//! Spreads a channel's calls over several servers.

mod balancer;
pub(super) mod discover;
pub(super) mod dns;

pub(super) use self::balancer::Balancer;

//! Spreads a channel's calls over several servers, and steers them round those that are sick.

mod balancer;
mod choice;
pub(super) mod discover;
pub(super) mod dns;
mod health;
mod member;
mod outlier;

pub(super) use self::balancer::Balancer;
pub(super) use self::member::{Member, Outcome};

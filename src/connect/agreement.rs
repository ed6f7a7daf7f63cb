//! What two ends settle about congestion control in their handshake.
//!
//! Each keeps its own controller. All that one owes the other is the signals which the other's
//! sending half needs.

use crate::congestion::{self, Signals};
use crate::protocol::Notices;

/// How an end with `own_spec` is to notify a peer whose controller is `spec` and has `needs`, over a link that supplies
/// `supplied`. Fails if that controller would have no effect.
pub(super) fn agree(
    own_spec: &str,
    spec: &str,
    needs: u64,
    supplied: Signals,
) -> Result<Notices, String> {
    let name = congestion::name_in(spec);
    let needs = Signals::from_bits(needs).ok_or_else(|| {
        format!("congestion controller {name:?} needs signals that are unknown to its peer")
    })?;
    if !supplied.contains(needs) {
        return Err(format!(
            "congestion controller {name:?} needs {needs}, but its peer supplies {supplied}"
        ));
    }
    Ok(if !needs.contains(Signals::MARKS) {
        Notices::Unwanted
    } else if name == congestion::name_in(own_spec) {
        Notices::ByController
    } else {
        Notices::AlsoForMarks
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_peer_gets_what_it_needs_or_is_told_why_not() {
        let agree = |spec, needs: Signals| agree("pacc:a=0.1", spec, needs.bits(), Signals::LIVE);
        assert_eq!(agree("pacc:b=5", Signals::MARKS), Ok(Notices::ByController));
        assert_eq!(agree("dcqcn", Signals::MARKS), Ok(Notices::AlsoForMarks));
        assert_eq!(agree("swift", Signals::DELAY), Ok(Notices::Unwanted));
        assert!(agree("hpcc", Signals::TELEMETRY).unwrap_err().contains("per-hop telemetry"));
        assert!(
            super::agree("pacc", "new", 1 << 40, Signals::LIVE).unwrap_err().contains("unknown")
        );
    }
}

//! Chooses among servers by the power of two choices.

use smallvec::SmallVec;

/// How many servers a call draws at random, to find two that are fit, before it looks at all.
const MAX_DRAWS: usize = 8;

/// A server gets a call only if none of an earlier rank can take it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Rank {
    Fit,
    /// This call has been sent to it already.
    Tried,
    Ejected,
    /// Its health service says so.
    NotServing,
    /// It has left a ping unanswered.
    Silent,
}

/// A server that can take a call.
#[derive(Clone, Copy, Debug)]
pub(super) struct Candidate {
    pub(super) rank: Rank,
    /// The calls that are open on its connection, or wait to be.
    pub(super) calls: u32,
    /// It has failed a call lately.
    pub(super) is_failing: bool,
}

impl Candidate {
    /// A server that fails quickly has few open calls, and must not win more than its share by that.
    fn beats(self, earlier: Self) -> bool {
        let is_lighter = self.calls < earlier.calls && (earlier.is_failing || !self.is_failing);
        self.rank < earlier.rank || self.rank == earlier.rank && is_lighter
    }
}

/// The better of two fit servers among `count`, or else the best that can take a call at all.
pub(super) fn choose(
    count: usize,
    candidate: impl Fn(usize) -> Option<Candidate>,
) -> Option<usize> {
    let mut drawn = SmallVec::<[usize; MAX_DRAWS]>::new();
    let (mut best, mut fit) = (None::<(Candidate, usize)>, 0);
    let mut consider = |index| {
        if let Some(candidate) = candidate(index) {
            fit += usize::from(candidate.rank == Rank::Fit);
            best = best.filter(|&(best, _)| !candidate.beats(best)).or(Some((candidate, index)));
        }
        fit
    };
    let mut found = 0;
    while found < 2 && drawn.len() < count.min(MAX_DRAWS) {
        let index = fastrand::usize(..count);
        if !drawn.contains(&index) {
            drawn.push(index);
            found = consider(index);
        }
    }
    if found == 0 && count > MAX_DRAWS {
        let start = fastrand::usize(..count);
        (start..count).chain(0..start).any(|index| consider(index) > 0);
    }
    best.map(|(_, index)| index)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn with(calls: u32) -> Option<Candidate> {
        Some(Candidate { rank: Rank::Fit, calls, is_failing: false })
    }

    fn shares(loads: &[Option<Candidate>]) -> Vec<usize> {
        fastrand::seed(1);
        let mut picks = vec![0; loads.len()];
        (0..3000).for_each(|_| picks[choose(loads.len(), |index| loads[index]).unwrap()] += 1);
        picks
    }

    #[test]
    fn equal_servers_get_equal_shares_whatever_lies_between_them() {
        let picks = shares(&[with(0), None, None, with(0), with(0)]);
        assert!([0, 3, 4].iter().all(|&index| (900..1100).contains(&picks[index])), "{picks:?}");
    }

    #[test]
    fn the_busiest_server_gets_nothing_and_a_suspect_is_the_last_resort() {
        let suspect = with(0).map(|it| Candidate { rank: Rank::Silent, ..it });
        assert_eq!(shares(&[with(9), suspect, with(3)]), [0, 0, 3000]);
        assert_eq!(shares(&[None, suspect]), [0, 3000]);
    }

    #[test]
    fn failing_quickly_wins_a_server_no_more_than_its_share() {
        let failing = with(0).map(|it| Candidate { is_failing: true, ..it });
        assert!((900..1100).contains(&shares(&[with(9), failing, with(9)])[1]));
    }

    #[test]
    fn the_only_live_server_of_many_is_always_found() {
        let mut loads = vec![None; 100];
        assert_eq!(choose(loads.len(), |index| loads[index]), None);
        assert_eq!(choose(0, |_| with(0)), None);
        loads[37] = with(5);
        assert_eq!(shares(&loads)[37], 3000);
    }
}

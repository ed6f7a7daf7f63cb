//! Decides whose packet goes next: equal bytes for each calling process.

use std::collections::VecDeque;

/// A process that opens sessions. Both directions of a session count towards its share.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Tenant(pub(crate) u64);

/// Deficit round robin (Shreedhar and Varghese, 1995), with the debt paid afterwards. A tenant may
/// send `QUANTUM` bytes in a round, and its own items keep their order.
pub(super) struct FairQueue<T, const QUANTUM: isize> {
    /// Whose turn it is. It is empty only if all are.
    current: Flow<T>,
    others: VecDeque<Flow<T>>,
    /// The buffer of the last tenant that ran dry, for the next that begins.
    spare: VecDeque<T>,
}

struct Flow<T> {
    tenant: Tenant,
    credit: isize,
    items: VecDeque<T>,
}

impl<T, const QUANTUM: isize> Default for FairQueue<T, QUANTUM> {
    fn default() -> Self {
        let current = Flow { tenant: Tenant(0), credit: QUANTUM, items: VecDeque::new() };
        Self { current, others: VecDeque::new(), spare: VecDeque::new() }
    }
}

impl<T, const QUANTUM: isize> FairQueue<T, QUANTUM> {
    #[inline]
    pub(super) fn push(&mut self, tenant: Tenant, item: T) {
        if self.current.tenant == tenant || self.current.items.is_empty() {
            self.current.tenant = tenant;
            self.current.items.push_back(item);
        } else if let Some(flow) = self.others.iter_mut().find(|flow| flow.tenant == tenant) {
            flow.items.push_back(item);
        } else {
            self.spare.push_back(item);
            let items = std::mem::take(&mut self.spare);
            self.others.push_back(Flow { tenant, credit: QUANTUM, items });
        }
    }

    #[inline]
    pub(super) fn front(&self) -> Option<&T> {
        self.current.items.front()
    }

    /// Takes the front item, which has `bytes`.
    #[inline]
    pub(super) fn pop(&mut self, bytes: usize) -> Option<T> {
        let item = self.current.items.pop_front();
        if !self.others.is_empty() {
            self.charge(bytes);
        }
        item
    }

    fn charge(&mut self, bytes: usize) {
        self.current.credit -= bytes as isize;
        if self.current.credit <= 0 || self.current.items.is_empty() {
            let next = self.others.pop_front().expect("there are others");
            let mut last = std::mem::replace(&mut self.current, next);
            last.credit += QUANTUM;
            match last.items.is_empty() {
                true => self.spare = last.items,
                false => self.others.push_back(last),
            }
        }
    }
}

#[test]
fn tenants_get_equal_bytes_whatever_their_sizes_and_backlogs() {
    let mut queue = FairQueue::<(usize, usize), 4000>::default();
    (0..80).for_each(|_| queue.push(Tenant(0), (0, 3000)));
    (0..2).for_each(|_| queue.push(Tenant(1), (1, 100)));
    let mut sent = [0_usize; 2];
    for _ in 0..100_000 {
        let &(tenant, bytes) = queue.front().unwrap();
        sent[tenant] += bytes;
        queue.pop(bytes);
        queue.push(Tenant(tenant as u64), (tenant, bytes));
    }
    assert!(sent[0].abs_diff(sent[1]) <= 8000, "{sent:?}");
    assert_eq!(std::iter::from_fn(|| queue.pop(1)).count(), 82);
}

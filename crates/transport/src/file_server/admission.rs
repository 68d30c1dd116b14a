//! Limits the connections, in all and from one address.

use std::{
    collections::HashMap,
    net::IpAddr,
    sync::{Arc, Mutex},
};

use nix::sys::resource::{Resource, getrlimit};

const MAX_CONNECTIONS: usize = 2048;
/// One address may have this share of them.
const CALLERS_TO_FILL: usize = 4;
/// This many connections beyond a limit are told why. Further ones are just closed.
const MAX_REFUSED: usize = 64;

pub struct Admission {
    limit: usize,
    counts: Mutex<Counts>,
}

#[derive(Default)]
struct Counts {
    admitted: usize,
    refused: usize,
    by_caller: HashMap<IpAddr, usize>,
}

/// Counts one connection until it is dropped.
pub struct Ticket {
    admission: Arc<Admission>,
    caller: IpAddr,
    refusal: Option<String>,
}

impl Admission {
    /// A download takes three descriptors, and most of them are left for the rest of the process.
    pub fn new() -> Arc<Self> {
        let (descriptors, _) = getrlimit(Resource::RLIMIT_NOFILE).unwrap_or((1024, 1024));
        Self::with_limit((descriptors / 8).min(MAX_CONNECTIONS as _) as usize)
    }

    fn with_limit(limit: usize) -> Arc<Self> {
        Arc::new(Self {
            limit,
            counts: Mutex::default(),
        })
    }

    pub fn admit(self: &Arc<Self>, caller: IpAddr) -> Option<Ticket> {
        let mut counts = self.counts.lock().unwrap();
        let caller_limit = self.limit / CALLERS_TO_FILL;
        let open = if counts.by_caller.get(&caller) >= Some(&caller_limit) {
            Some(format!("your address has {caller_limit} connections"))
        } else if counts.admitted >= self.limit {
            Some(format!("the node has {} connections", self.limit))
        } else {
            None
        };

        if open.is_none() {
            counts.admitted += 1;
            *counts.by_caller.entry(caller).or_default() += 1;
        } else if counts.refused < MAX_REFUSED {
            counts.refused += 1;
        } else {
            return None;
        }
        Some(Ticket {
            admission: self.clone(),
            caller,
            refusal: open.map(|open| format!("{open}, which is the limit; use fewer at once")),
        })
    }
}

impl Ticket {
    pub fn refusal(&self) -> Option<&str> {
        self.refusal.as_deref()
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        let mut counts = self.admission.counts.lock().unwrap();
        if self.refusal.is_some() {
            counts.refused -= 1;
            return;
        }
        counts.admitted -= 1;
        if let Some(count) = counts.by_caller.remove(&self.caller)
            && count > 1
        {
            counts.by_caller.insert(self.caller, count - 1);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_address_cannot_take_every_connection() {
        let admission = Admission::with_limit(8);
        let admit = |host: u8| admission.admit([10, 0, 0, host].into()).unwrap();
        let mut open = vec![admit(1), admit(1)];
        assert!(admit(1).refusal().unwrap().contains("your address has 2"));

        open.extend([2, 2, 3, 3, 4, 4].map(admit));
        assert!(open.iter().all(|ticket| ticket.refusal().is_none()));
        assert!(admit(5).refusal().unwrap().contains("the node has 8"));

        open.remove(0);
        assert_eq!(admit(1).refusal(), None);
    }
}

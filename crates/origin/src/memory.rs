//! Bounds the memory that the listings and answers of all resolves hold together.
//!
//! Each has its own limit too, but many tenants may reach theirs at once. A resolve that would go
//! over fails as a transient error and frees what it holds, so the others can finish.

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering::Relaxed},
};

use modelcache_manifest::{Error, Reason, Result};

const MAX_BYTES: usize = 256 << 20;
/// A resolve that holds less is never refused, so large listings cannot keep out small ones.
const SMALL_BYTES: usize = 512 << 10;
/// A resolve is not refused while all the others hold less, so the largest listing can finish.
const FEW_OTHER_BYTES: usize = 32 << 20;

/// What all resolves of a process hold.
#[derive(Clone, Default)]
pub struct Memory(Arc<AtomicUsize>);

/// What one resolve holds.
#[derive(Clone)]
pub struct Account {
    all: Memory,
    own: Arc<AtomicUsize>,
}

/// Bytes that count against an account until this is dropped.
pub struct Charge {
    account: Account,
    bytes: usize,
}

impl Memory {
    pub fn account(&self) -> Account {
        Account {
            all: self.clone(),
            own: Arc::default(),
        }
    }
}

impl Account {
    pub fn charge(&self) -> Charge {
        Charge {
            account: self.clone(),
            bytes: 0,
        }
    }
}

impl Charge {
    pub fn add(&mut self, bytes: usize) -> Result<()> {
        self.bytes += bytes;
        let own = self.account.own.fetch_add(bytes, Relaxed) + bytes;
        let all = self.account.all.0.fetch_add(bytes, Relaxed) + bytes;
        if all <= MAX_BYTES || own <= SMALL_BYTES || all.saturating_sub(own) <= FEW_OTHER_BYTES {
            return Ok(());
        }
        let message = "other large sources are being listed, and listings may hold 256 MiB \
                       together; it is tried again";
        Err(Error::new(Reason::OriginUnavailable, message))
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.account.own.fetch_sub(self.bytes, Relaxed);
        self.account.all.0.fetch_sub(self.bytes, Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_large_listing_keeps_out_another_until_it_ends_but_no_small_one() {
        let memory = Memory::default();
        let charge = |bytes| {
            let mut charge = memory.account().charge();
            charge.add(bytes).map(|()| charge)
        };

        let large = charge(300 << 20).unwrap();
        assert!(charge(100 << 10).is_ok());
        assert!(charge(100 << 20).is_err_and(|error| error.reason.is_transient()));
        drop(large);
        assert!(charge(100 << 20).is_ok());
    }
}

//! The faults that a test can inject, and the rules that say which requests get them.

use std::{
    ops::Range,
    sync::{Arc, Condvar, Mutex},
    time::Duration,
};

/// One way in which a response goes wrong.
#[derive(Clone)]
pub enum Fault {
    /// Answers with this status and these headers.
    Status(u16, Vec<(&'static str, String)>),
    /// Answers with this status and this body.
    Saying(u16, String),
    /// Never answers.
    Silence,
    /// Answers this much later.
    Late(Duration),
    /// Adds or replaces a header of the normal response.
    Header(&'static str, String),
    /// Closes the connection after this many bytes of a body.
    CutAfter(u64),
    /// Sends this many bytes of a body, and then nothing.
    StallAfter(u64),
    /// Sends a body at this many bytes a second.
    Trickle(u64),
    /// Flips a bit of the byte at this offset of the file.
    FlipBit(u64),
    /// Stops a body at these bytes of the file, until the latch opens. See [`Hold`].
    #[doc(hidden)]
    HoldAt(Range<u64>, Arc<Latch>),
}

/// A fault, and the requests that it applies to.
#[derive(Clone)]
pub struct Rule {
    pub(crate) fault: Fault,
    path_part: String,
    exempt_authorization: Option<String>,
    /// How many more matching requests pass before the fault applies.
    pub(crate) skip: usize,
    /// How many more requests get the fault.
    pub(crate) times: usize,
    /// How many matching requests pass after each one that gets the fault.
    gap: usize,
}

impl Fault {
    pub fn status(status: u16) -> Self {
        Self::Status(status, Vec::new())
    }

    /// Makes a rule for each GET whose path contains `path_part`, unless it is redirected.
    pub fn on(self, path_part: &str) -> Rule {
        Rule {
            fault: self,
            path_part: path_part.into(),
            exempt_authorization: None,
            skip: 0,
            times: usize::MAX,
            gap: 0,
        }
    }
}

impl Rule {
    /// Applies the fault to this many requests only.
    pub fn times(self, times: usize) -> Self {
        Self { times, ..self }
    }

    /// Lets this many requests pass first.
    pub fn after(self, skip: usize) -> Self {
        Self { skip, ..self }
    }

    /// Applies the fault to one in this many requests.
    pub fn every(self, requests: usize) -> Self {
        Self {
            gap: requests - 1,
            ..self
        }
    }

    /// Lets requests with this `Authorization` header pass.
    pub fn unless_authorized(self, header: &str) -> Self {
        Self {
            exempt_authorization: Some(header.into()),
            ..self
        }
    }

    /// Counts the request, and returns whether the fault applies to it.
    pub(crate) fn applies_to(
        &mut self,
        path: &str,
        range: &Range<u64>,
        authorization: Option<&String>,
    ) -> bool {
        let exempt = self.exempt_authorization.as_ref();
        if exempt.is_some() && exempt == authorization {
            return false;
        }

        let affects_range = match &self.fault {
            Fault::FlipBit(offset) => range.contains(offset),
            Fault::HoldAt(held, latch) => {
                let overlaps = range.start < held.end && held.start < range.end;
                overlaps && !latch.state.lock().unwrap().is_open
            }
            _ => true,
        };
        if !affects_range || !path.contains(&self.path_part) || self.times == 0 {
            return false;
        }

        if self.skip > 0 {
            self.skip -= 1;
            return false;
        }
        self.times -= 1;
        self.skip = self.gap;
        true
    }
}

/// Blocks responses until its [`Hold`] is dropped.
#[derive(Default)]
pub struct Latch {
    state: Mutex<LatchState>,
    opened: Condvar,
}

#[derive(Default)]
struct LatchState {
    is_open: bool,
    waiting: usize,
}

impl Latch {
    pub(crate) fn wait(&self) {
        let mut state = self.state.lock().unwrap();
        state.waiting += 1;
        drop(self.opened.wait_while(state, |state| !state.is_open));
    }
}

/// Stops a download at a known point until it is dropped, so that a test needs no timing.
///
/// It stops every request for those bytes, not only the first, because a client replaces a stalled
/// request within seconds.
pub struct Hold(Arc<Latch>);

impl Hold {
    pub(crate) fn new(held: Range<u64>) -> (Self, Fault) {
        let latch = Arc::new(Latch::default());
        (Self(latch.clone()), Fault::HoldAt(held, latch))
    }

    /// How many responses have reached the hold so far.
    pub fn waiting(&self) -> usize {
        self.0.state.lock().unwrap().waiting
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        self.0.state.lock().unwrap().is_open = true;
        self.0.opened.notify_all();
    }
}

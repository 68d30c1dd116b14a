use std::{
    ops::Range,
    sync::{Arc, Condvar, Mutex},
};

#[derive(Clone)]
pub enum Fault {
    /// Answers with this status and these headers.
    Status(u16, Vec<(&'static str, String)>),
    /// Answers with this status and this body.
    Saying(u16, String),
    /// Never answers.
    Silence,
    /// Adds or replaces a header of the right answer.
    Header(&'static str, String),
    /// Closes the connection after this many bytes of a body.
    CutAfter(u64),
    /// Sends this many bytes of a body, and then nothing.
    StallAfter(u64),
    /// Sends a body at this many bytes a second.
    Trickle(u64),
    /// Flips a bit of the byte at this offset of the file.
    FlipBit(u64),
    #[doc(hidden)]
    HoldAt(Range<u64>, Arc<Latch>),
}

#[derive(Clone)]
pub struct Rule {
    pub(crate) fault: Fault,
    path_part: String,
    spared: Option<String>,
    pub(crate) skip: usize,
    pub(crate) times: usize,
}

impl Fault {
    pub fn status(status: u16) -> Self {
        Self::Status(status, Vec::new())
    }

    /// Applies to each GET whose path contains `path_part`, other than one that is redirected.
    pub fn on(self, path_part: &str) -> Rule {
        Rule {
            fault: self,
            path_part: path_part.into(),
            spared: None,
            skip: 0,
            times: usize::MAX,
        }
    }
}

impl Rule {
    pub fn times(self, times: usize) -> Self {
        Self { times, ..self }
    }

    /// Lets this many requests pass first.
    pub fn after(self, skip: usize) -> Self {
        Self { skip, ..self }
    }

    /// Lets requests with this `Authorization` header pass.
    pub fn unless_authorized(self, header: &str) -> Self {
        Self {
            spared: Some(header.into()),
            ..self
        }
    }

    /// Counts the request, and says whether the fault strikes it.
    pub(crate) fn strikes(
        &mut self,
        path: &str,
        range: &Range<u64>,
        authorization: Option<&String>,
    ) -> bool {
        if self.spared.is_some() && self.spared.as_ref() == authorization {
            return false;
        }
        let is_touched = match &self.fault {
            Fault::FlipBit(offset) => range.contains(offset),
            Fault::HoldAt(held, latch) => {
                range.start < held.end
                    && held.start < range.end
                    && !latch.state.lock().unwrap().is_open
            }
            _ => true,
        };
        if !is_touched || !path.contains(&self.path_part) || self.times == 0 {
            return false;
        }
        let strikes = self.skip == 0;
        *(if strikes {
            &mut self.times
        } else {
            &mut self.skip
        }) -= 1;
        strikes
    }
}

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

/// Stops a download at a known point, so that a test needs no timing.
///
/// It stops every request for those bytes. A client replaces a stalled request within seconds, so to stop only the
/// first would hold it no longer than that.
pub struct Hold(Arc<Latch>);

impl Hold {
    pub(crate) fn new(held: Range<u64>) -> (Self, Fault) {
        let latch = Arc::new(Latch::default());
        (Self(latch.clone()), Fault::HoldAt(held, latch))
    }

    /// How many answers have come up against it.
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

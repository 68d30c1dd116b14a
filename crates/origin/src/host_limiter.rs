//! Bounds the requests to one host, and makes all of them respect a refusal that one of them got.

use std::{
    sync::{Arc, Mutex},
    time::Duration,
};

use tokio::{
    sync::{OwnedSemaphorePermit, Semaphore},
    time::Instant,
};

const MAX_CONNECTIONS: usize = 64;
/// After this long without a refusal, the limit doubles.
const CALM: Duration = Duration::from_secs(10);
/// For a host that does not say how long to wait. The pause doubles while it refuses everything.
const FIRST_PAUSE: Duration = Duration::from_millis(250);
const MAX_DOUBLINGS: u32 = 4;

pub struct HostLimiter {
    slots: Arc<Semaphore>,
    state: Mutex<State>,
}

struct State {
    limit: usize,
    limit_since: Instant,
    paused_until: Instant,
    pauses_in_a_row: u32,
}

/// The right to one request in flight.
pub struct Slot {
    limiter: Arc<HostLimiter>,
    permit: OwnedSemaphorePermit,
}

impl Default for HostLimiter {
    fn default() -> Self {
        let now = Instant::now();
        Self {
            slots: Arc::new(Semaphore::new(MAX_CONNECTIONS)),
            state: Mutex::new(State {
                limit: MAX_CONNECTIONS,
                limit_since: now,
                paused_until: now,
                pauses_in_a_row: 0,
            }),
        }
    }
}

impl HostLimiter {
    pub async fn enter(self: Arc<Self>) -> Slot {
        loop {
            let permit = self
                .slots
                .clone()
                .acquire_owned()
                .await
                .expect("the semaphore is never closed");
            match self.admit(Instant::now()) {
                Ok(()) => {
                    return Slot {
                        limiter: self,
                        permit,
                    };
                }
                Err(paused_until) => {
                    drop(permit);
                    tokio::time::sleep_until(paused_until).await;
                }
            }
        }
    }

    /// For a refusal that another node got.
    pub fn pause(&self, time: Duration) {
        let mut state = self.state.lock().unwrap();
        state.paused_until = state.paused_until.max(Instant::now() + time);
    }

    pub fn paused_for(&self) -> Duration {
        self.state
            .lock()
            .unwrap()
            .paused_until
            .saturating_duration_since(Instant::now())
    }

    fn admit(&self, now: Instant) -> Result<(), Instant> {
        let mut state = self.state.lock().unwrap();
        if now < state.paused_until {
            return Err(state.paused_until);
        }
        if now >= state.limit_since + CALM {
            let more = state.limit.min(MAX_CONNECTIONS - state.limit);
            self.slots.add_permits(more);
            state.limit += more;
            state.limit_since = now;
        }
        Ok(())
    }
}

impl Slot {
    /// Pauses the host, and gives this slot up. The limit so settles at what the host accepts.
    /// Returns the pause, unless the host was paused already.
    pub fn refused(self, requested: Option<Duration>) -> Option<Duration> {
        let mut state = self.limiter.state.lock().unwrap();
        let is_news = state.paused_until <= Instant::now();
        let pause =
            requested.unwrap_or(FIRST_PAUSE * (1 << state.pauses_in_a_row.min(MAX_DOUBLINGS)));
        state.pauses_in_a_row += u32::from(is_news);
        state.paused_until = state.paused_until.max(Instant::now() + pause);
        state.limit_since = state.paused_until;
        if state.limit > 1 {
            state.limit -= 1;
            self.permit.forget();
        }
        is_news.then_some(pause)
    }

    pub fn accepted(&self) {
        self.limiter.state.lock().unwrap().pauses_in_a_row = 0;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn refusals_narrow_the_gate_to_one_and_calm_widens_it_again() {
        let limiter = Arc::new(HostLimiter::default());
        for _ in 0..2 * MAX_CONNECTIONS {
            limiter.clone().enter().await.refused(Some(Duration::ZERO));
        }
        assert_eq!(limiter.slots.available_permits(), 1);

        let widths = (1..=7).map(|calms| {
            limiter.admit(Instant::now() + CALM * calms).unwrap();
            limiter.slots.available_permits()
        });
        assert_eq!(widths.collect::<Vec<_>>(), [2, 4, 8, 16, 32, 64, 64]);
    }
}

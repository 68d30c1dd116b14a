//! Limits the concurrent requests to one host, and pauses all of them when one is throttled.

use std::{
    sync::{Arc, Mutex},
    time::Duration,
};

use tokio::{
    sync::{OwnedSemaphorePermit, Semaphore},
    time::Instant,
};

/// Downloads choose their own number of connections, which is far lower.
const MAX_CONNECTIONS: usize = 4096;
/// After this long without throttling, the limit doubles.
const RECOVERY_INTERVAL: Duration = Duration::from_secs(10);
/// The pause for a host that does not say how long to wait. It doubles while the host throttles
/// every request.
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

/// A permit for one request in flight.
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
    /// Waits until a slot is free and the host is not paused.
    pub async fn acquire(self: Arc<Self>) -> Slot {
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

    /// Pauses the host without lowering the limit. It is used when another node was throttled.
    pub fn pause(&self, time: Duration) {
        let mut state = self.state.lock().unwrap();
        state.paused_until = state.paused_until.max(Instant::now() + time);
    }

    pub fn paused_for(&self) -> Duration {
        let state = self.state.lock().unwrap();
        state.paused_until.saturating_duration_since(Instant::now())
    }

    /// Fails with the end of the pause if the host is paused. Otherwise raises the limit if that is
    /// due.
    fn admit(&self, now: Instant) -> Result<(), Instant> {
        let mut state = self.state.lock().unwrap();
        if now < state.paused_until {
            return Err(state.paused_until);
        }

        if now >= state.limit_since + RECOVERY_INTERVAL {
            let added = state.limit.min(MAX_CONNECTIONS - state.limit);
            self.slots.add_permits(added);
            state.limit += added;
            state.limit_since = now;
        }
        Ok(())
    }
}

impl Slot {
    /// Pauses the host and lowers its limit to one less than the requests in flight, so that the
    /// limit settles at what the host accepts. Returns the pause, unless the host was paused already.
    pub fn record_throttled(self, requested: Option<Duration>) -> Option<Duration> {
        let mut state = self.limiter.state.lock().unwrap();
        let is_new_pause = state.paused_until <= Instant::now();
        let doublings = state.pauses_in_a_row.min(MAX_DOUBLINGS);
        let pause = requested.unwrap_or(FIRST_PAUSE * (1 << doublings));

        if is_new_pause {
            state.pauses_in_a_row += 1;
        }
        state.paused_until = state.paused_until.max(Instant::now() + pause);

        state.limit_since = state.paused_until;
        state.limit -= self.limiter.slots.forget_permits(MAX_CONNECTIONS);
        if state.limit > 1 {
            state.limit -= 1;
            self.permit.forget();
        }
        is_new_pause.then_some(pause)
    }

    pub fn record_accepted(&self) {
        self.limiter.state.lock().unwrap().pauses_in_a_row = 0;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn throttling_lowers_the_limit_below_the_requests_in_flight_and_time_raises_it_again() {
        let limiter = Arc::new(HostLimiter::default());
        let mut in_flight = Vec::new();
        for _ in 0..10 {
            in_flight.push(limiter.clone().acquire().await);
        }
        in_flight.remove(0).record_throttled(Some(Duration::ZERO));
        drop(in_flight);
        assert_eq!(limiter.slots.available_permits(), 9);

        for _ in 0..2 {
            let slot = limiter.clone().acquire().await;
            slot.record_throttled(Some(Duration::ZERO));
        }
        assert_eq!(limiter.slots.available_permits(), 1);

        let mut limits = Vec::new();
        for intervals in 1..=13_u32 {
            let later = Instant::now() + RECOVERY_INTERVAL * intervals;
            limiter.admit(later).unwrap();
            limits.push(limiter.slots.available_permits());
        }
        assert_eq!(limits[..3], [2, 4, 8]);
        assert_eq!(limits[11..], [MAX_CONNECTIONS; 2]);
    }
}

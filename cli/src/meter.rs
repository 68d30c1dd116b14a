//! Progress with rate and time left: a bar on a terminal, and a plain line now and then elsewhere.

use std::{
    collections::VecDeque,
    time::{Duration, Instant},
};

use indicatif::{HumanDuration, ProgressBar, ProgressStyle};
use modelcache_manifest::human;

use crate::console::{self, BARS};

const FIRST_LINE_AFTER: Duration = Duration::from_secs(1);
const LINE_EVERY: Duration = Duration::from_secs(5);
const RATE_WINDOW: Duration = Duration::from_secs(5);

pub struct Meter {
    label: String,
    bar: Option<ProgressBar>,
    next_line: Instant,
    samples: VecDeque<(Instant, u64)>,
}

impl Meter {
    pub fn new(label: &str) -> Self {
        Self {
            label: label.into(),
            bar: None,
            next_line: Instant::now() + FIRST_LINE_AFTER,
            samples: VecDeque::new(),
        }
    }

    /// The rate comes from `moved`, which may leave out what was on disk already. A `total` of zero is unknown.
    pub fn show(&mut self, done: u64, total: u64, moved: u64) {
        if done == 0 && total == 0 {
            return;
        }
        let now = Instant::now();
        self.samples.retain(|(at, _)| now - *at < RATE_WINDOW);
        self.samples.push_back((now, moved));
        let (since, before) = self.samples[0];
        let text = describe(
            done,
            total,
            moved.saturating_sub(before) as f64 / (now - since).as_secs_f64().max(0.001),
        );
        if !BARS.is_hidden() {
            let style = || {
                ProgressStyle::with_template("{prefix} {wide_bar} {msg}").expect("a valid template")
            };
            let new = || {
                BARS.add(
                    ProgressBar::new(total)
                        .with_style(style())
                        .with_prefix(self.label.clone()),
                )
            };
            let bar = self.bar.get_or_insert_with(new);
            bar.set_length(total);
            bar.set_position(done);
            bar.set_message(text);
        } else if now >= self.next_line && tracing::enabled!(tracing::Level::INFO) {
            console::note(format!("{}: {text}", self.label));
            self.next_line = now + LINE_EVERY;
        }
    }
}

impl Drop for Meter {
    fn drop(&mut self) {
        if let Some(bar) = &self.bar {
            bar.finish_and_clear();
            BARS.remove(bar);
        }
    }
}

fn describe(done: u64, total: u64, bytes_per_second: f64) -> String {
    let rate = format!("{}/s", human(bytes_per_second as u64));
    if total == 0 {
        return format!("{}, {rate}", human(done));
    }
    let left = Duration::try_from_secs_f64(total.saturating_sub(done) as f64 / bytes_per_second);
    let left = left
        .map(|left| format!(", {:#} left", HumanDuration(left)))
        .unwrap_or_default();
    format!("{} of {}, {rate}{left}", human(done), human(total))
}

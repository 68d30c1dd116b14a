//! Decides whether a pod has a hit, and what it does with its folder afterwards. No I/O.

use std::time::Duration;

use k8s_openapi::jiff::Timestamp;
use kube::ResourceExt;
use modelcache_proto::fleet::{AdviseRequest, Finding};

use super::{
    pod::CompilePod,
    table::{KeyedPod, Stored},
};
use crate::kubernetes::crds::compile_cache::CompileKey;

pub const SHORT_WAIT: Duration = Duration::from_secs(2);
/// It is shorter than a kubelet's delay after a third failure, so no clean start is missed.
const LONG_WAIT: Duration = Duration::from_secs(10);
/// A pod that is not Ready after this long is asked about less often.
const USUAL_START: Duration = Duration::from_secs(600);
const QUIET_WITH_PROBE: Duration = Duration::from_secs(5);
/// With no probe a server is Ready before it compiles, and a compiler writes nothing until it ends.
const QUIET_WITHOUT_PROBE: Duration = Duration::from_secs(120);

#[derive(Debug, PartialEq)]
pub enum Advice {
    Wait(Duration),
    AwaitQuiet(Duration),
    /// Upload this many bytes, unless another pod is uploading.
    Upload(u64),
    Clear,
    Stop(&'static str),
    /// Like `Stop`, for a pod whose kernels will not be saved.
    GiveUp(&'static str),
}

/// `caches` are those of the pod's namespace. It returns `None` if the answer depends on the
/// image's digest, and that is not known yet.
pub fn find(key: &CompileKey, caches: &[Stored]) -> Option<Finding> {
    let miss = |cause: String| Finding {
        name: key.name().unwrap_or_default(),
        fingerprint: key.fingerprint(),
        miss: cause,
        ..Finding::default()
    };
    let nearest = caches
        .iter()
        .map(|stored| (stored, key.differences(&stored.cache.spec.key)))
        .filter(|(stored, differences)| stored.archive.is_some() || differences.is_empty())
        .min_by_key(|(_, differences)| differences.len());
    let Some((stored, differences)) = nearest else {
        return Some(miss("the namespace has no compile cache yet".into()));
    };
    let nearest_name = stored.cache.name_any();
    if !differences.is_empty() {
        let parts = differences.join(", ");
        return Some(miss(format!(
            "the nearest, {nearest_name}, differs in: {parts}"
        )));
    }

    key.name()?;
    Some(match stored.archive {
        None => miss("another pod has not finished its upload".into()),
        Some(archive) if archive.is_lost => miss("no node has the archive any more".into()),
        Some(archive) => Finding {
            name: nearest_name,
            fingerprint: key.fingerprint(),
            miss: String::new(),
            uid: stored.cache.uid().unwrap_or_default(),
            pin: archive.pin.to_string(),
            bytes: archive.bytes,
        },
    })
}

/// `stored` is the CompileCache for the pod's key, if that exists.
pub fn advise(
    keyed: &KeyedPod,
    stored: Option<&Stored>,
    request: &AdviseRequest,
    now: Timestamp,
) -> Advice {
    let pod = &keyed.pod;
    if pod.is_going() || pod.has_failed_for_good() {
        return Advice::Stop("the pod is ending");
    }
    let Some(restore) = &pod.restore else {
        return Advice::Wait(SHORT_WAIT);
    };
    if pod.has_hit() && !request.has_cleared {
        return after_hit(pod, now);
    }

    if let Some(stored) = stored
        && let Some(archive) = stored.archive
    {
        let is_rejected = restore.report.is_unusable || request.has_cleared;
        let is_being_dropped = archive.is_lost || (is_rejected && stored.was_sent_to(pod));
        if is_being_dropped {
            return Advice::Wait(SHORT_WAIT);
        }
        return Advice::Stop("the cluster has an archive for this key");
    }
    let (Ok(located), Some(_)) = (&keyed.located, &keyed.name) else {
        return Advice::Wait(LONG_WAIT);
    };
    let at_start = &restore.report.fingerprint;
    let has_changed = !at_start.is_empty() && *at_start != located.key.fingerprint();
    if has_changed || pod.has_another_image() {
        return Advice::GiveUp("the image, a model or the node has changed since the pod started");
    }

    let quiet = if pod.has_succeeded() {
        if pod.has_probe {
            return Advice::GiveUp("the server has a probe, and has ended before its upload");
        }
        Duration::ZERO
    } else if !pod.is_ready {
        return until_ready(pod, now);
    } else if pod.has_probe {
        QUIET_WITH_PROBE
    } else {
        QUIET_WITHOUT_PROBE
    };
    match request.quiet_bytes {
        Some(bytes) => Advice::Upload(bytes),
        None => Advice::AwaitQuiet(quiet),
    }
}

fn until_ready(pod: &CompilePod, now: Timestamp) -> Advice {
    match &pod.restore {
        Some(restore) if restore.age(now) > USUAL_START => Advice::Wait(LONG_WAIT),
        _ => Advice::Wait(SHORT_WAIT),
    }
}

fn after_hit(pod: &CompilePod, now: Timestamp) -> Advice {
    if pod.has_succeeded() || !pod.is_on_probation(now) {
        Advice::Stop("the archive has served")
    } else if pod.is_crash_looping() {
        Advice::Clear
    } else if pod.is_ready {
        Advice::Wait(LONG_WAIT)
    } else {
        Advice::Wait(SHORT_WAIT)
    }
}

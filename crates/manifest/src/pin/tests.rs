//! Tests of a pin's id, fetch keys, redaction and stored form.

use super::*;
use crate::{Algorithm, Checksum, Digest};

fn file(path: &str) -> PinnedFile {
    PinnedFile::new(
        path.parse().unwrap(),
        Some(1),
        Check::Sha256(Digest::of("x")),
    )
}

fn http(url: &str, files: Vec<PinnedFile>) -> Pin {
    let origin = Origin::Http {
        url: url.parse().unwrap(),
    };
    Pin::new(origin, files).unwrap()
}

fn hub(endpoint: &str, repo: &str, files: Vec<PinnedFile>) -> Pin {
    let origin = Origin::Hub {
        endpoint: endpoint.parse().unwrap(),
        repo: repo.into(),
        commit: "c".repeat(40),
    };
    Pin::new(origin, files).unwrap()
}

#[test]
fn a_redacted_pin_has_no_secret_and_takes_back_only_its_own_url() {
    for url in [
        "https://me:SECRET@host/w",
        "https://SECRET@host/w",
        "https://host/w?sig=SECRET",
    ] {
        let pin = http(url, vec![file("w")]);
        let sent = serde_json::to_string(&pin.redacted()).unwrap();
        assert!(!sent.contains("SECRET"), "{sent}");

        let received: Pin = serde_json::from_str(&sent).unwrap();
        assert_eq!(received.id(), pin.id());
        assert_eq!(received.fetch_key(&file("w")), pin.fetch_key(&file("w")));
        assert_eq!(received.with_secret_url(url), Some(pin));
        assert_eq!(received.with_secret_url("https://host/w?sig=other"), None);
    }

    let without_secret = http("https://host/w", vec![file("w")]);
    assert_eq!(without_secret.redacted(), without_secret);
}

#[test]
fn listing_order_does_not_change_the_revision() {
    let id = |paths: [&str; 2]| hub("https://hub", "o/m", paths.map(file).into()).id();
    assert_eq!(id(["a", "b"]), id(["b", "a"]));
    assert_ne!(id(["a", "b"]), id(["a", "c"]));
}

#[test]
fn a_fetch_is_shared_within_a_hub_and_never_across_origins() {
    let key = |pin: Pin| pin.fetch_key(&file("w"));
    assert_eq!(
        key(hub("https://hub", "o/a", vec![])),
        key(hub("https://hub", "o/b", vec![]))
    );
    assert_ne!(
        key(hub("https://hub", "o/a", vec![])),
        key(hub("https://other", "o/a", vec![]))
    );
    assert_ne!(
        key(http("https://h/f?id=1", vec![])),
        key(http("https://h/f?id=2", vec![]))
    );
}

#[test]
fn a_checksum_or_a_version_changes_no_name_and_unpacking_changes_the_revisions() {
    let pin = |file| http("https://h/f", vec![file]);
    let names = |pin: &Pin| (pin.id(), pin.fetch_key(&pin.files[0]));
    let plain = PinnedFile::new("f".parse().unwrap(), Some(1), Check::Etag("e".into()));
    let checksum = Checksum::new(Algorithm::Crc32, &[0; 4]);
    let stated = pin(PinnedFile {
        checksum,
        version: Some("7".into()),
        ..plain.clone()
    });
    assert_eq!(names(&stated), names(&pin(plain)));
    assert_eq!(stated.verification(), Verification::Recorded);

    let unpacking = stated.clone().unpacking(&Selection::default()).unwrap();
    assert_ne!(unpacking.id(), stated.id());
    assert_eq!(
        serde_json::from_value::<Pin>(serde_json::json!(unpacking)).unwrap(),
        unpacking
    );
}

#[test]
fn a_stored_pin_is_checked_again_when_read() {
    let pin = hub("https://hub", "o/m", vec![file("a"), file("b")]);
    let json = serde_json::to_string(&pin).unwrap();
    assert!(serde_json::from_str::<Pin>(&json).is_ok());

    for path in ["\"../b\"", "\"a/b\"", "\"a\""] {
        let edited = json.replace("\"b\"", path);
        assert!(serde_json::from_str::<Pin>(&edited).is_err(), "{path}");
    }
}

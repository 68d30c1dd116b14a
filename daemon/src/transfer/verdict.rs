//! Whether the bytes that arrived may be stored.

use modelcache_manifest::{Check, Checksum, Digest, Error, PinnedFile, Reason};

use super::reader::End;
use crate::hashing::Hashed;

const MAX_READINGS: usize = 3;

#[derive(Debug, PartialEq, Eq)]
pub enum Verdict {
    Accept,
    ReadAgain(String),
    Refuse(Error),
}

/// The origin's checksum, unless a SHA-256 that is checked in any case says more. A seal's bytes have passed it already.
pub fn checksum_to_compute(file: &PinnedFile, sealed: Option<Digest>) -> Option<&Checksum> {
    file.checksum.as_ref().filter(|_| sealed.is_none() && file.sha256().is_none())
}

/// `sealed` is the digest that another node committed. `earlier` are the digests of our own rejected readings.
pub fn judge(file: &PinnedFile, sealed: Option<Digest>, got: &Hashed, end: End, earlier: &[Digest]) -> Verdict {
    let wrong_sha256 = [file.sha256(), sealed].into_iter().flatten().find(|expected| *expected != got.sha256);
    let wrong_checksum = file.checksum.as_ref().zip(got.checksum.as_ref()).filter(|(stated, got)| stated != got);
    let is_proven = file.has_digest() || got.checksum.is_some() || sealed.is_some() || end == End::Certain;
    let flaw = match (&file.check, &got.git_blob, wrong_sha256) {
        (Check::GitBlob(expected), Some(got), _) if got != expected => {
            format!("expected git blob id {expected}, got {got}")
        }
        (.., Some(expected)) => format!("expected SHA-256 {expected}, got {}", got.sha256),
        _ if let Some((stated, got)) = wrong_checksum => {
            format!("expected the checksum {} ({}), got {}", stated.value, stated.kind(), got.value)
        }
        _ if is_proven || earlier.contains(&got.sha256) => return Verdict::Accept,
        _ => match earlier.last() {
            None => "the server gives no length, so a cut would look like the end".into(),
            Some(earlier) => format!("the server gives no length, and sent SHA-256 {earlier}, then {}", got.sha256),
        },
    };
    if earlier.len() + 1 < MAX_READINGS {
        return Verdict::ReadAgain(flaw);
    }
    let mut remedy = "nothing was published; check the file at the origin, and any proxy or mirror between".to_owned();
    if wrong_checksum.is_some() {
        remedy += "; if the stated checksum is what is wrong, mend it and refresh the model, or give the file's sha256";
    }
    Verdict::Refuse(Error::new(Reason::DigestMismatch, format!("wrong after {MAX_READINGS} tries: {flaw}; {remedy}")))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn verdict(check: Check, sealed: Option<&str>, end: End, earlier: &[&str]) -> Verdict {
        let file = PinnedFile::new("f".parse().unwrap(), None, check);
        let got = Hashed { size: 3, sha256: Digest::of("got"), git_blob: None, checksum: None };
        judge(&file, sealed.map(Digest::of), &got, end, &earlier.iter().map(Digest::of).collect::<Vec<_>>())
    }

    #[test]
    fn a_seal_binds_a_source_that_has_no_digest() {
        let etag = || Check::Etag("e".into());
        assert_eq!(verdict(etag(), Some("got"), End::Unconfirmed, &[]), Verdict::Accept);
        assert!(matches!(verdict(etag(), Some("other"), End::Certain, &[]), Verdict::ReadAgain(_)));
        assert!(matches!(verdict(etag(), Some("other"), End::Certain, &["got", "got"]), Verdict::Refuse(_)));
    }

    #[test]
    fn an_unconfirmed_end_needs_two_equal_readings() {
        let reading = |earlier: &[&str]| verdict(Check::Reading("r".into()), None, End::Unconfirmed, earlier);
        assert!(matches!(reading(&[]), Verdict::ReadAgain(_)));
        assert_eq!(reading(&["cut", "got"]), Verdict::Accept);
        assert!(matches!(reading(&["cut", "cut elsewhere"]), Verdict::Refuse(_)));
    }
}

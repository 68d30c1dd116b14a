//! Decides whether the bytes that arrived may be stored, or must be read again. No I/O.

use modelcache_manifest::{Check, Checksum, Digest, Error, PinnedFile, Reason};
use modelcache_store::hash::Hashed;

const MAX_READINGS: usize = 3;

/// How a reading of a file ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum End {
    Certain,
    /// The server closed the connection, and gave no length to tell that from a cut.
    Unconfirmed,
}

#[derive(Debug, PartialEq, Eq)]
pub enum Verdict {
    Accept,
    ReadAgain(String),
    Refuse(Error),
}

/// The origin's checksum, unless a SHA-256 is known, which proves more and is computed in any case.
pub fn checksum_to_compute(file: &PinnedFile, sealed: Option<Digest>) -> Option<&Checksum> {
    if sealed.is_some() || file.sha256().is_some() {
        None
    } else {
        file.checksum.as_ref()
    }
}

/// `sealed` is the digest that another node committed. `earlier` has the digests of this node's own
/// rejected readings.
pub fn judge(
    file: &PinnedFile,
    sealed: Option<Digest>,
    got: &Hashed,
    end: End,
    earlier: &[Digest],
) -> Verdict {
    let wrong_checksum = checksum_mismatch(file, got);
    let is_proven =
        file.has_digest() || got.checksum.is_some() || sealed.is_some() || end == End::Certain;
    let cause =
        if let Some(mismatch) = digest_mismatch(file, sealed, got).or(wrong_checksum.clone()) {
            mismatch
        } else if is_proven || earlier.contains(&got.sha256) {
            return Verdict::Accept;
        } else if let Some(previous) = earlier.last() {
            format!(
                "the server gives no length, and sent SHA-256 {previous}, then {}",
                got.sha256
            )
        } else {
            "the server gives no length, so a cut would look like the end".into()
        };
    if earlier.len() + 1 < MAX_READINGS {
        return Verdict::ReadAgain(cause);
    }

    if let Some(error) = signature_mismatch(file, got).filter(|_| wrong_checksum.is_none()) {
        return Verdict::Refuse(error);
    }
    let mut message = format!(
        "wrong after {MAX_READINGS} tries: {cause}; nothing was published; check the file at the \
         origin, and any proxy or mirror between"
    );
    if wrong_checksum.is_some() {
        message += "; if the stated checksum is what is wrong, fix it and refresh the model, or \
            give the file's sha256";
    }
    Verdict::Refuse(Error::new(Reason::DigestMismatch, message))
}

fn digest_mismatch(file: &PinnedFile, sealed: Option<Digest>, got: &Hashed) -> Option<String> {
    if let Check::GitBlob(expected) = &file.check
        && let Some(computed) = &got.git_blob
        && computed != expected
    {
        return Some(format!("expected git blob id {expected}, got {computed}"));
    }
    let mut expected = [file.sha256(), sealed].into_iter().flatten();
    let other = expected.find(|expected| *expected != got.sha256)?;
    Some(format!("expected SHA-256 {other}, got {}", got.sha256))
}

/// It is `None` unless the bytes are those that the origin has listed, as far as that can be told.
fn signature_mismatch(file: &PinnedFile, got: &Hashed) -> Option<Error> {
    let is_as_listed = match (&file.check, &got.git_blob) {
        (Check::GitBlob(expected), Some(computed)) => computed == expected,
        _ => true,
    };
    let signed = file.signed.filter(|signed| *signed != got.sha256)?;
    is_as_listed.then(|| Error::changed_since_signing(signed, got.sha256))
}

fn checksum_mismatch(file: &PinnedFile, got: &Hashed) -> Option<String> {
    let stated = file.checksum.as_ref()?;
    let computed = got.checksum.as_ref()?;
    if stated == computed {
        return None;
    }
    Some(format!(
        "expected the checksum {} ({}), got {}",
        stated.value,
        stated.kind(),
        computed.value
    ))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn verdict(check: Check, sealed: Option<&str>, end: End, earlier: &[&str]) -> Verdict {
        let file = PinnedFile::new("f".parse().unwrap(), None, check);
        let got = Hashed {
            size: 3,
            sha256: Digest::of("got"),
            git_blob: None,
            checksum: None,
        };
        judge(
            &file,
            sealed.map(Digest::of),
            &got,
            end,
            &earlier.iter().map(Digest::of).collect::<Vec<_>>(),
        )
    }

    #[test]
    fn a_seal_binds_a_source_that_has_no_digest() {
        let etag = || Check::Etag("e".into());
        assert_eq!(
            verdict(etag(), Some("got"), End::Unconfirmed, &[]),
            Verdict::Accept
        );
        assert!(matches!(
            verdict(etag(), Some("other"), End::Certain, &[]),
            Verdict::ReadAgain(_)
        ));
        assert!(matches!(
            verdict(etag(), Some("other"), End::Certain, &["got", "got"]),
            Verdict::Refuse(_)
        ));
    }

    #[test]
    fn an_unconfirmed_end_needs_two_equal_readings() {
        let reading =
            |earlier: &[&str]| verdict(Check::Reading("r".into()), None, End::Unconfirmed, earlier);
        assert!(matches!(reading(&[]), Verdict::ReadAgain(_)));
        assert_eq!(reading(&["cut", "got"]), Verdict::Accept);
        assert!(matches!(
            reading(&["cut", "cut elsewhere"]),
            Verdict::Refuse(_)
        ));
    }
}

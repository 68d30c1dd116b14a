//! Creates certificate authorities, and decides when they are replaced. It does no I/O.
//!
//! An authority is valid for a year. At half that age its successor is published, and a month later
//! the successor starts to sign. So clients have a month to learn of the successor, and the
//! certificate of a daemon that cannot reach the control plane stays valid for five months.
//!
//! A clock that is wrong for a while must not cost the authority that everyone trusts. So an
//! authority is dropped only once its successor signs, and one from the future is ignored.

use std::time::{Duration, SystemTime};

use modelcache_manifest::{Error, Reason, Result};
use rcgen::{
    BasicConstraints, CertificateParams, DnType, ExtendedKeyUsagePurpose, IsCa, Issuer, KeyPair,
    KeyUsagePurpose,
};
use serde::{Deserialize, Serialize};

const DAY: Duration = Duration::from_secs(24 * 3600);
const LIFETIME: Duration = DAY.saturating_mul(365);
/// The age at which an authority gets a successor.
const SUCCESSOR_AGE: Duration = DAY.saturating_mul(182);
/// The age at which an authority takes over signing from its predecessor.
const SIGNING_AGE: Duration = DAY.saturating_mul(30);

/// A self-signed authority and its private key. The Secret stores a list of these, oldest first.
/// The type has no `Debug`, so that the key cannot be logged.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct CertificateAuthority {
    /// The time of creation, in seconds since 1970.
    created: u64,
    pub certificate: String,
    key: String,
    /// The common name.
    name: String,
}

/// An issued certificate and its private key, as PEM.
pub struct Leaf {
    pub certificate: String,
    pub key: String,
}

fn certificate_error(error: rcgen::Error) -> Error {
    let remedy = "delete the Secret modelcache-ca to start with a new authority";
    Error::new(
        Reason::Internal,
        format!("cannot make a certificate: {error}; {remedy}"),
    )
}

fn authority_params(name: &str, created: SystemTime) -> CertificateParams {
    let mut params = CertificateParams::default();
    params.distinguished_name.push(DnType::CommonName, name);
    params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
    params.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::CrlSign];
    // Validity starts a day early, to allow for clocks that are behind.
    params.not_before = (created - DAY).into();
    params.not_after = (created + LIFETIME).into();
    params
}

impl CertificateAuthority {
    fn new(now: SystemTime) -> Result<Self> {
        let created = now
            .duration_since(SystemTime::UNIX_EPOCH)
            .unwrap_or_default()
            .as_secs();
        let name = format!("modelcache authority {:08x}", fastrand::u32(..));
        let key = KeyPair::generate().map_err(certificate_error)?;
        let certificate = authority_params(&name, now)
            .self_signed(&key)
            .map_err(certificate_error)?
            .pem();
        Ok(Self {
            created,
            certificate,
            key: key.serialize_pem(),
            name,
        })
    }

    fn created(&self) -> SystemTime {
        SystemTime::UNIX_EPOCH + Duration::from_secs(self.created)
    }

    fn age(&self, now: SystemTime) -> Duration {
        now.duration_since(self.created()).unwrap_or_default()
    }

    /// Whether it was created by a clock that was ahead, so that its validity has not begun.
    fn is_from_the_future(&self, now: SystemTime) -> bool {
        self.created() > now + DAY
    }

    /// Issues a server certificate for these DNS names. It is valid for as long as the authority.
    pub fn issue(&self, names: &[String]) -> Result<Leaf> {
        let issuer_params = authority_params(&self.name, self.created());
        let mut params = CertificateParams::new(names).map_err(certificate_error)?;
        params
            .distinguished_name
            .push(DnType::CommonName, "modelcache");
        params.not_before = issuer_params.not_before;
        params.not_after = issuer_params.not_after;
        params.key_usages = vec![KeyUsagePurpose::DigitalSignature];
        params.extended_key_usages = vec![
            ExtendedKeyUsagePurpose::ServerAuth,
            ExtendedKeyUsagePurpose::ClientAuth,
        ];
        params.use_authority_key_identifier_extension = true;

        let key = KeyPair::generate().map_err(certificate_error)?;
        let issuer_key = KeyPair::from_pem(&self.key).map_err(certificate_error)?;
        let issuer = Issuer::new(issuer_params, issuer_key);
        let certificate = params.signed_by(&key, &issuer).map_err(certificate_error)?;
        Ok(Leaf {
            certificate: certificate.pem(),
            key: key.serialize_pem(),
        })
    }
}

/// Drops the expired authorities, and adds a new one if that is due. The result is never empty.
pub fn rotate(
    mut authorities: Vec<CertificateAuthority>,
    now: SystemTime,
) -> Result<Vec<CertificateAuthority>> {
    let has_signer = authorities
        .iter()
        .any(|authority| (SIGNING_AGE..LIFETIME).contains(&authority.age(now)));
    if has_signer {
        authorities.retain(|authority| authority.age(now) < LIFETIME);
    }
    let is_young = |authority: &CertificateAuthority| {
        !authority.is_from_the_future(now) && authority.age(now) < SUCCESSOR_AGE
    };
    let needs_successor = !authorities.iter().any(is_young);
    if needs_successor {
        authorities.push(CertificateAuthority::new(now)?);
    }
    Ok(authorities)
}

/// Of the valid authorities, returns the last that is old enough to sign, or the first if none is.
/// `authorities` must come from [`rotate`], so that one is valid.
pub fn signer(authorities: &[CertificateAuthority], now: SystemTime) -> &CertificateAuthority {
    let is_valid = |authority: &&CertificateAuthority| {
        !authority.is_from_the_future(now) && authority.age(now) < LIFETIME
    };
    let mut valid = authorities.iter().filter(is_valid);
    let old_enough = valid
        .clone()
        .rfind(|authority| authority.age(now) >= SIGNING_AGE);
    old_enough.or(valid.next()).unwrap_or(&authorities[0])
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use rustls::{
        RootCertStore,
        client::{WebPkiServerVerifier, danger::ServerCertVerifier},
        pki_types::{CertificateDer, UnixTime, pem::PemObject},
    };

    use super::*;

    #[allow(deprecated, reason = "rustls marks ring so")]
    fn trusts(authorities: &[CertificateAuthority], leaf: &Leaf, now: SystemTime) -> bool {
        let parse = |pem: &str| CertificateDer::from_pem_slice(pem.as_bytes()).unwrap();
        let mut roots = RootCertStore::empty();
        let certificates = authorities
            .iter()
            .map(|authority| parse(&authority.certificate));
        roots.add_parsable_certificates(certificates);

        let now = UnixTime::since_unix_epoch(now.duration_since(SystemTime::UNIX_EPOCH).unwrap());
        let verifier = WebPkiServerVerifier::builder(Arc::new(roots))
            .build()
            .unwrap();
        verifier
            .verify_server_cert(
                &parse(&leaf.certificate),
                &[],
                &"modelcache".try_into().unwrap(),
                &[],
                now,
            )
            .is_ok()
    }

    #[test]
    fn after_a_jump_of_the_clock_the_old_bundle_still_works() {
        let now = SystemTime::now();
        let before = rotate(Vec::new(), now).unwrap();
        for wrong_time in [now + 200 * DAY, now + 3650 * DAY, now - 3650 * DAY] {
            let meanwhile = rotate(before.clone(), wrong_time).unwrap();
            let after = rotate(meanwhile, now).unwrap();
            let leaf = signer(&after, now).issue(&["modelcache".into()]).unwrap();
            assert!(trusts(&before, &leaf, now));
        }

        let installed_ahead = rotate(Vec::new(), now + 3650 * DAY).unwrap();
        let after = rotate(installed_ahead, now).unwrap();
        let leaf = signer(&after, now).issue(&["modelcache".into()]).unwrap();
        assert!(trusts(&after, &leaf, now));
    }

    /// The authorities of one day, and a certificate that was issued on that day.
    struct Day {
        authorities: Vec<CertificateAuthority>,
        leaf: Leaf,
    }

    #[test]
    fn for_three_years_a_month_old_bundle_and_a_five_month_old_certificate_both_work() {
        let start = SystemTime::now();
        let mut days = Vec::<Day>::new();
        for day in 0..3 * 365_usize {
            let now = start + DAY * day as u32;
            let previous = days.last().map(|yesterday| yesterday.authorities.clone());
            let authorities = rotate(previous.unwrap_or_default(), now).unwrap();
            let leaf = signer(&authorities, now)
                .issue(&["modelcache".into()])
                .unwrap();
            assert!(authorities.len() <= 3);
            days.push(Day { authorities, leaf });

            let today = &days[day];
            let a_month_ago = &days[day.saturating_sub(29)];
            let five_months_ago = &days[day.saturating_sub(150)];
            assert!(
                trusts(&a_month_ago.authorities, &today.leaf, now),
                "an old bundle, on day {day}"
            );
            assert!(
                trusts(&today.authorities, &five_months_ago.leaf, now),
                "an old certificate, on day {day}"
            );
        }
        assert!(!trusts(
            &days[0].authorities,
            &days[400].leaf,
            start + DAY * 400
        ));
    }
}

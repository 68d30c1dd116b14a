//! The certificate authorities, and when they are replaced. No I/O.
//!
//! An authority lives for a year. At half that age its successor is published, and a month later the successor starts
//! to sign. So clients have a month to learn of it, and a daemon that hears from nobody stays valid for five months.

use std::time::{Duration, SystemTime};

use modelcache_manifest::{Error, Reason, Result};
use rcgen::{
    BasicConstraints, CertificateParams, DnType, ExtendedKeyUsagePurpose, IsCa, Issuer, KeyPair,
    KeyUsagePurpose,
};
use serde::{Deserialize, Serialize};

const DAY: Duration = Duration::from_secs(24 * 3600);
const LIFETIME: Duration = DAY.saturating_mul(365);
const SUCCEEDED_AT: Duration = DAY.saturating_mul(182);
const SIGNS_FROM: Duration = DAY.saturating_mul(30);

/// Stored in a Secret, oldest first. It has no `Debug`, since it holds a key.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct CertificateAuthority {
    /// In seconds since 1970.
    created: u64,
    pub certificate: String,
    key: String,
    /// The common name.
    name: String,
}

pub struct Leaf {
    pub certificate: String,
    pub key: String,
}

fn failed(error: rcgen::Error) -> Error {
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
    // A day early, for clocks that are behind.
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
        let key = KeyPair::generate().map_err(failed)?;
        let certificate = authority_params(&name, now)
            .self_signed(&key)
            .map_err(failed)?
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

    /// A server's certificate, valid for as long as the authority.
    pub fn issue(&self, names: &[String]) -> Result<Leaf> {
        let own = authority_params(&self.name, self.created());
        let mut params = CertificateParams::new(names).map_err(failed)?;
        params
            .distinguished_name
            .push(DnType::CommonName, "modelcache");
        params.not_before = own.not_before;
        params.not_after = own.not_after;
        params.key_usages = vec![KeyUsagePurpose::DigitalSignature];
        params.extended_key_usages = vec![
            ExtendedKeyUsagePurpose::ServerAuth,
            ExtendedKeyUsagePurpose::ClientAuth,
        ];
        params.use_authority_key_identifier_extension = true;
        let key = KeyPair::generate().map_err(failed)?;
        let issuer = Issuer::new(own, KeyPair::from_pem(&self.key).map_err(failed)?);
        Ok(Leaf {
            certificate: params.signed_by(&key, &issuer).map_err(failed)?.pem(),
            key: key.serialize_pem(),
        })
    }
}

/// The authorities that there should be now. There is always one.
pub fn rotate(
    mut authorities: Vec<CertificateAuthority>,
    now: SystemTime,
) -> Result<Vec<CertificateAuthority>> {
    authorities.retain(|authority| authority.age(now) < LIFETIME);
    if authorities
        .last()
        .is_none_or(|newest| newest.age(now) >= SUCCEEDED_AT)
    {
        authorities.push(CertificateAuthority::new(now)?);
    }
    Ok(authorities)
}

/// `authorities` come from [`rotate`].
pub fn signer(authorities: &[CertificateAuthority], now: SystemTime) -> &CertificateAuthority {
    authorities
        .iter()
        .rfind(|authority| authority.age(now) >= SIGNS_FROM)
        .unwrap_or(&authorities[0])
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
        roots.add_parsable_certificates(authorities.iter().map(|it| parse(&it.certificate)));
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
    fn for_three_years_a_month_old_bundle_and_a_five_month_old_certificate_both_work() {
        let start = SystemTime::now();
        let mut days = Vec::<(Vec<CertificateAuthority>, Leaf)>::new();
        for day in 0..3 * 365_usize {
            let now = start + DAY * day as u32;
            let authorities = rotate(
                days.last().map(|(it, _)| it.clone()).unwrap_or_default(),
                now,
            )
            .unwrap();
            let leaf = signer(&authorities, now)
                .issue(&["modelcache".into()])
                .unwrap();
            assert!(authorities.len() <= 3);
            days.push((authorities, leaf));
            assert!(
                trusts(&days[day.saturating_sub(29)].0, &days[day].1, now),
                "an old bundle, on day {day}"
            );
            assert!(
                trusts(&days[day].0, &days[day.saturating_sub(150)].1, now),
                "an old certificate, on day {day}"
            );
        }
        assert!(!trusts(&days[0].0, &days[400].1, start + DAY * 400));
    }
}

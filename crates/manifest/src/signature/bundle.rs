//! Parses a Sigstore bundle.

use serde::{Deserialize, de::IgnoredAny};
use serde_json::value::RawValue;
use sigstore_types::{
    DsseEnvelope, MediaType, Statement, VerificationMaterial,
    bundle::VerificationMaterialContent as Material,
};

use super::{malformed, unsupported};
use crate::{Result, quoted};

const STATEMENT_TYPE: &str = "application/vnd.in-toto+json";
/// The limit for the certificates and log entries. Their parser takes many times their size.
const MAX_MATERIAL_BYTES: usize = 256 << 10;

pub struct Bundle {
    envelope: DsseEnvelope,
    /// The bytes that the signature is of.
    pub message: Vec<u8>,
    /// In DER, with the signer's own first. A bare key has none.
    pub certificates: Vec<Vec<u8>>,
}

/// The crate's own `Bundle` would hold all of an untrusted document in memory as a tree.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Parts<'a> {
    media_type: String,
    #[serde(borrow)]
    verification_material: &'a RawValue,
    dsse_envelope: Option<DsseEnvelope>,
    message_signature: Option<IgnoredAny>,
}

impl Bundle {
    pub fn parse(json: &str) -> Result<Self> {
        let parts: Parts = serde_json::from_str(json).map_err(malformed)?;
        if parts.media_type.parse::<MediaType>().is_err() {
            return Err(unsupported(&format!("a {}", quoted(&parts.media_type))));
        }
        let envelope = match (parts.dsse_envelope, parts.message_signature) {
            (Some(envelope), _) => envelope,
            (None, Some(_)) => return Err(unsupported("one of `cosign sign-blob`")),
            (None, None) => return Err(malformed("it has no envelope")),
        };
        Ok(Self {
            message: envelope.pae(),
            envelope,
            certificates: certificates(parts.verification_material.get())?,
        })
    }

    pub fn signature(&self) -> &[u8] {
        self.envelope.signature.sig.as_bytes()
    }

    /// Call it only once the signer is proven.
    pub fn statement(&self) -> Result<Statement> {
        let payload_type = &self.envelope.payload_type;
        if payload_type != STATEMENT_TYPE {
            return Err(unsupported(&format!("of a {}", quoted(payload_type))));
        }
        serde_json::from_slice(self.envelope.payload.as_bytes()).map_err(malformed)
    }
}

fn certificates(material: &str) -> Result<Vec<Vec<u8>>> {
    if material.len() > MAX_MATERIAL_BYTES {
        return Err(malformed("its certificates take more than 256 KiB"));
    }
    let material: VerificationMaterial = serde_json::from_str(material).map_err(malformed)?;
    Ok(match material.content {
        Material::Certificate(certificate) => vec![certificate.raw_bytes.as_bytes().into()],
        Material::X509CertificateChain { certificates } => certificates
            .iter()
            .map(|certificate| certificate.raw_bytes.as_bytes().into())
            .collect(),
        _ => Vec::new(),
    })
}

//! The signature algorithms. They are ring's, apart from the curve P-521, which ring lacks.

use p521::ecdsa::{Signature, VerifyingKey, signature::hazmat::PrehashVerifier};
use ring::digest;
use rustls_pki_types::{
    AlgorithmIdentifier, InvalidSignature, SignatureVerificationAlgorithm, SubjectPublicKeyInfoDer,
    alg_id,
};
use webpki::RawPublicKeyEntity;

type Algorithm = &'static dyn SignatureVerificationAlgorithm;

static P521_SHA256: P521 = P521(&digest::SHA256, alg_id::ECDSA_SHA256);
static P521_SHA384: P521 = P521(&digest::SHA384, alg_id::ECDSA_SHA384);
static P521_SHA512: P521 = P521(&digest::SHA512, alg_id::ECDSA_SHA512);

/// `model-signing` lets the hash follow the curve. cosign may use SHA-256 with any curve.
static OF_BUNDLES: [Algorithm; 5] = [
    webpki::ring::ECDSA_P256_SHA256,
    webpki::ring::ECDSA_P384_SHA384,
    &P521_SHA512,
    webpki::ring::ECDSA_P384_SHA256,
    &P521_SHA256,
];

/// The algorithms with which an authority may sign a certificate.
pub fn of_certificates() -> Vec<Algorithm> {
    let on_p521: [Algorithm; 3] = [&P521_SHA256, &P521_SHA384, &P521_SHA512];
    [webpki::ALL_VERIFICATION_ALGS, &on_p521].concat()
}

/// Whether a public key, in DER, is one that may sign a bundle.
pub fn is_supported(key: &[u8]) -> bool {
    use webpki::Error::InvalidSignatureForPublicKey;

    outcomes(key, b"", b"").any(|outcome| outcome == Err(InvalidSignatureForPublicKey))
}

pub fn has_signed(key: &[u8], message: &[u8], signature: &[u8]) -> bool {
    outcomes(key, message, signature).any(|outcome| outcome.is_ok())
}

fn outcomes(
    key: &[u8],
    message: &[u8],
    signature: &[u8],
) -> impl Iterator<Item = Result<(), webpki::Error>> {
    OF_BUNDLES.iter().map(move |algorithm| {
        let key = SubjectPublicKeyInfoDer::from(key);
        RawPublicKeyEntity::try_from(&key)?.verify_signature(*algorithm, message, signature)
    })
}

#[derive(Debug)]
struct P521(&'static digest::Algorithm, AlgorithmIdentifier);

impl SignatureVerificationAlgorithm for P521 {
    fn verify_signature(
        &self,
        public_key: &[u8],
        message: &[u8],
        signature: &[u8],
    ) -> Result<(), InvalidSignature> {
        let verify = || {
            let key = VerifyingKey::from_sec1_bytes(public_key)?;
            let hash = digest::digest(self.0, message);
            key.verify_prehash(hash.as_ref(), &Signature::from_der(signature)?)
        };
        verify().map_err(|_| InvalidSignature)
    }

    fn public_key_alg_id(&self) -> AlgorithmIdentifier {
        alg_id::ECDSA_P521
    }

    fn signature_alg_id(&self) -> AlgorithmIdentifier {
        self.1
    }
}

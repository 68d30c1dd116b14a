//! Verifies a pod's service-account token with the API server's public keys. It does no I/O.

use std::time::SystemTime;

use base64::{Engine, prelude::BASE64_URL_SAFE_NO_PAD};
use modelcache_manifest::Name;
use ring::signature::{
    ECDSA_P256_SHA256_FIXED, ECDSA_P384_SHA384_FIXED, EcdsaVerificationAlgorithm,
    RSA_PKCS1_2048_8192_SHA256, RsaPublicKeyComponents, UnparsedPublicKey,
};
use serde::Deserialize;

const AUDIENCE: &str = "modelcache";
/// How far the node's clock may differ from that of the API server.
const CLOCK_SKEW_SECONDS: u64 = 60;
/// The first byte of an elliptic-curve point that is encoded with both of its coordinates.
const UNCOMPRESSED_POINT_TAG: u8 = 4;

/// The API server's public keys, as a JSON Web Key set.
#[derive(Deserialize)]
pub struct TokenKeys {
    keys: Vec<Key>,
}

/// A JSON Web Key. Its numbers are in base64url, and a field that its type lacks is empty.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Key {
    /// The type of the key. Only `RSA` and `EC` are supported.
    kty: String,
    /// The curve of an EC key.
    crv: String,
    /// The modulus of an RSA key.
    n: String,
    /// The exponent of an RSA key.
    e: String,
    /// The x coordinate of an EC key.
    x: String,
    /// The y coordinate of an EC key.
    y: String,
}

/// The fields of a token's payload that are checked.
#[derive(Deserialize)]
struct Payload {
    /// The subject, such as `system:serviceaccount:NAMESPACE:NAME`.
    sub: String,
    /// The audiences that the token is meant for.
    aud: Vec<String>,
    /// When the token expires, in seconds since the Unix epoch.
    exp: u64,
    /// When the token becomes valid, in seconds since the Unix epoch.
    #[serde(default)]
    nbf: u64,
    /// The objects that the token is bound to.
    #[serde(default, rename = "kubernetes.io")]
    bound: Bound,
}

#[derive(Default, Deserialize)]
struct Bound {
    pod: Option<BoundPod>,
}

#[derive(Debug, Deserialize)]
pub struct BoundPod {
    pub name: String,
    pub uid: String,
}

/// Whom a valid token stands for.
#[derive(Debug)]
pub struct Bearer {
    pub namespace: Name,
    /// It is `None` for a token that is bound to no pod.
    pub pod: Option<BoundPod>,
}

impl TokenKeys {
    /// An error says what is wrong with the token.
    pub fn verify(&self, token: &str, now: SystemTime) -> Result<Bearer, &'static str> {
        // A token is `header.payload.signature`, and the signature covers the first two parts.
        let (signed_part, signature) = token.rsplit_once('.').unwrap_or_default();
        let signature = decode(signature);
        let is_signed = self
            .keys
            .iter()
            .any(|key| key.has_signed(signed_part.as_bytes(), &signature));
        if !is_signed {
            return Err("the token is not signed by this cluster");
        }

        let (_header, payload) = signed_part.split_once('.').unwrap_or_default();
        let payload: Payload = serde_json::from_slice(&decode(payload))
            .map_err(|_| "the token is not a projected one")?;
        if !payload.aud.iter().any(|audience| audience == AUDIENCE) {
            return Err("the token is for another audience");
        }
        if !payload.is_valid_at(now) {
            return Err("the token has expired, or the node's clock is wrong");
        }
        let namespace = payload.namespace();
        Ok(Bearer {
            namespace: namespace.ok_or("the token is not a service account's")?,
            pod: payload.bound.pod,
        })
    }
}

impl Key {
    /// Whether `signature` is this key's signature of `message`.
    ///
    /// The key determines the algorithm. The token's header is never read, so a token cannot choose
    /// a weak algorithm.
    fn has_signed(&self, message: &[u8], signature: &[u8]) -> bool {
        match (self.kty.as_str(), self.crv.as_str()) {
            ("RSA", _) => self.verify_rsa(message, signature),
            ("EC", "P-256") => self.verify_ecdsa(&ECDSA_P256_SHA256_FIXED, message, signature),
            ("EC", "P-384") => self.verify_ecdsa(&ECDSA_P384_SHA384_FIXED, message, signature),
            _ => false,
        }
    }

    fn verify_rsa(&self, message: &[u8], signature: &[u8]) -> bool {
        let public_key = RsaPublicKeyComponents {
            n: decode(&self.n),
            e: decode(&self.e),
        };
        public_key
            .verify(&RSA_PKCS1_2048_8192_SHA256, message, signature)
            .is_ok()
    }

    fn verify_ecdsa(
        &self,
        algorithm: &'static EcdsaVerificationAlgorithm,
        message: &[u8],
        signature: &[u8],
    ) -> bool {
        let mut point = vec![UNCOMPRESSED_POINT_TAG];
        point.extend(decode(&self.x));
        point.extend(decode(&self.y));

        let public_key = UnparsedPublicKey::new(algorithm, point);
        public_key.verify(message, signature).is_ok()
    }
}

impl Payload {
    fn is_valid_at(&self, now: SystemTime) -> bool {
        let now = now
            .duration_since(SystemTime::UNIX_EPOCH)
            .unwrap_or_default()
            .as_secs();
        let has_expired = now > self.exp.saturating_add(CLOCK_SKEW_SECONDS);
        let is_too_early = now + CLOCK_SKEW_SECONDS < self.nbf;
        !has_expired && !is_too_early
    }

    /// Returns the subject's namespace, if the subject is a service account.
    fn namespace(&self) -> Option<Name> {
        let account = self.sub.strip_prefix("system:serviceaccount:")?;
        let (namespace, _name) = account.split_once(':')?;
        namespace.parse().ok()
    }
}

/// Decodes base64url. Malformed text gives no bytes, which then fail to verify or to parse.
fn decode(text: &str) -> Vec<u8> {
    BASE64_URL_SAFE_NO_PAD.decode(text).unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use ring::{
        rand::SystemRandom,
        signature::{ECDSA_P256_SHA256_FIXED_SIGNING as P256, EcdsaKeyPair, KeyPair},
    };
    use serde_json::json;

    use super::*;

    fn encode(bytes: impl AsRef<[u8]>) -> String {
        BASE64_URL_SAFE_NO_PAD.encode(bytes)
    }

    fn new_key_pair() -> EcdsaKeyPair {
        let random = SystemRandom::new();
        let pkcs8 = EcdsaKeyPair::generate_pkcs8(&P256, &random).unwrap();
        EcdsaKeyPair::from_pkcs8(&P256, pkcs8.as_ref(), &random).unwrap()
    }

    /// Returns a key set with a key of an unsupported type, and then the pair's public key.
    fn key_set(key_pair: &EcdsaKeyPair) -> TokenKeys {
        let (x, y) = key_pair.public_key().as_ref()[1..].split_at(32);
        let keys = json!({
            "keys": [
                { "kty": "OKP" },
                { "kty": "EC", "crv": "P-256", "x": encode(x), "y": encode(y) },
            ],
        });
        serde_json::from_value(keys).unwrap()
    }

    /// Returns the header and the payload of a token that is valid from second 1000 to second 2000.
    fn unsigned_token(namespace: &str, audience: &str) -> String {
        let header = r#"{"alg":"ES256"}"#;
        let payload = json!({
            "sub": format!("system:serviceaccount:{namespace}:app"),
            "aud": [audience],
            "nbf": 1000,
            "exp": 2000,
        });
        format!("{}.{}", encode(header), encode(payload.to_string()))
    }

    fn sign(key_pair: &EcdsaKeyPair, text: &str) -> String {
        let signature = key_pair.sign(&SystemRandom::new(), text.as_bytes());
        encode(signature.unwrap())
    }

    #[test]
    fn only_a_current_token_of_this_cluster_for_us_names_a_namespace() {
        let cluster_key = new_key_pair();
        let foreign_key = new_key_pair();
        let keys = key_set(&cluster_key);
        let check = |unsigned: &str, signature: &str, seconds: u64| {
            let now = SystemTime::UNIX_EPOCH + Duration::from_secs(seconds);
            keys.verify(&format!("{unsigned}.{signature}"), now)
                .map(|bearer| bearer.namespace)
        };

        let token = unsigned_token("team", AUDIENCE);
        let signature = sign(&cluster_key, &token);
        assert_eq!(check(&token, &signature, 1500).unwrap().as_str(), "team");

        let foreign_signature = sign(&foreign_key, &token);
        let altered_token = unsigned_token("other", AUDIENCE);
        let api_token = unsigned_token("team", "kubernetes");
        let api_signature = sign(&cluster_key, &api_token);
        for (outcome, cause) in [
            (check(&token, &foreign_signature, 1500), "not signed"),
            (check(&token, "", 1500), "not signed"),
            (check(&altered_token, &signature, 1500), "not signed"),
            (check(&api_token, &api_signature, 1500), "audience"),
            (check(&token, &signature, 2061), "expired"),
            (check(&token, &signature, 939), "clock"),
        ] {
            assert!(outcome.unwrap_err().contains(cause), "{cause}");
        }
    }
}

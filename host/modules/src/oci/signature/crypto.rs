//! Lets `sigstore-verify` compute with ring, which TLS uses too, in place of aws-lc-rs.

use std::cell::RefCell;

use ring::{
    digest::{self, Context},
    signature::{self, UnparsedPublicKey, VerificationAlgorithm},
};
use sigstore_verify::{
    crypto::{CryptoProvider, Error, HashContext, Result, SigningScheme, install_default_provider},
    types::HashAlgorithm,
};

thread_local!(static MESSAGE: RefCell<Vec<u8>> = const { RefCell::new(Vec::new()) });

/// The crate panics without it, so whatever makes a key or a root calls this first.
pub(super) fn install() {
    // It fails only when it has been done.
    let _ = install_default_provider(&Ring);
}

/// Runs `verify`, which may check a signature of `message`.
///
/// The crate hashes a message and hands over only the hash, but ring verifies only whole messages.
pub(super) fn with_message<T>(message: &[u8], verify: impl FnOnce() -> T) -> T {
    MESSAGE.set(message.to_vec());
    let result = verify();
    MESSAGE.take();
    result
}

#[derive(Debug)]
struct Ring;

struct Hash(Context);

impl HashContext for Hash {
    fn update(&mut self, data: &[u8]) {
        self.0.update(data);
    }

    fn finalize(self: Box<Self>) -> Vec<u8> {
        self.0.finish().as_ref().to_vec()
    }
}

impl CryptoProvider for Ring {
    fn hash(&self, algorithm: HashAlgorithm) -> Result<Box<dyn HashContext>> {
        Ok(Box::new(Hash(Context::new(match algorithm {
            HashAlgorithm::Sha2256 => &digest::SHA256,
            HashAlgorithm::Sha2384 => &digest::SHA384,
            HashAlgorithm::Sha2512 => &digest::SHA512,
            other => return Err(Error::UnsupportedAlgorithm(other.to_string())),
        }))))
    }

    fn verify_raw(&self, scheme: SigningScheme, key: &[u8], message: &[u8], signed: &[u8]) -> Result<()> {
        let algorithm: &'static dyn VerificationAlgorithm = match scheme {
            SigningScheme::EcdsaP256Sha256 => &signature::ECDSA_P256_SHA256_ASN1,
            SigningScheme::EcdsaP256Sha384 => &signature::ECDSA_P256_SHA384_ASN1,
            SigningScheme::EcdsaP384Sha256 => &signature::ECDSA_P384_SHA256_ASN1,
            SigningScheme::EcdsaP384Sha384 => &signature::ECDSA_P384_SHA384_ASN1,
            SigningScheme::Ed25519 => &signature::ED25519,
            SigningScheme::RsaPkcs1Sha256 => &signature::RSA_PKCS1_2048_8192_SHA256,
            SigningScheme::RsaPkcs1Sha384 => &signature::RSA_PKCS1_2048_8192_SHA384,
            SigningScheme::RsaPkcs1Sha512 => &signature::RSA_PKCS1_2048_8192_SHA512,
            SigningScheme::RsaPssSha256 => &signature::RSA_PSS_2048_8192_SHA256,
            SigningScheme::RsaPssSha384 => &signature::RSA_PSS_2048_8192_SHA384,
            SigningScheme::RsaPssSha512 => &signature::RSA_PSS_2048_8192_SHA512,
            other => return Err(Error::UnsupportedAlgorithm(other.name().to_owned())),
        };
        UnparsedPublicKey::new(algorithm, key).verify(message, signed).map_err(|_| Error::SignatureInvalid { scheme })
    }

    /// Succeeds only for the hash of what [`with_message`] was given.
    fn verify_prehashed(&self, scheme: SigningScheme, key: &[u8], hash: &[u8], signed: &[u8]) -> Result<()> {
        let mut hasher = self.hash(scheme.hash_algorithm().ok_or(Error::SignatureInvalid { scheme })?)?;
        MESSAGE.with_borrow(|message| {
            hasher.update(message);
            if hasher.finalize() != hash {
                return Err(Error::SignatureInvalid { scheme });
            }
            self.verify_raw(scheme, key, message, signed)
        })
    }
}

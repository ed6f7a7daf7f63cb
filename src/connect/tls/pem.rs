//! Turns PEM text into what rustls takes, and checks that it can be used.

use std::collections::HashSet;
use std::sync::Arc;

use tokio_rustls::rustls::crypto::CryptoProvider;
use tokio_rustls::rustls::crypto::ring::cipher_suite;
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{
    CertificateDer, CertificateRevocationListDer, PrivateKeyDer, TrustAnchor,
};
use tokio_rustls::rustls::sign::CertifiedKey;
use tokio_rustls::rustls::{self, RootCertStore};

const BEGIN: &str = "-----BEGIN ";

/// Not the process's default, which the program may have set to suit something else.
pub(super) fn provider() -> Arc<CryptoProvider> {
    let cipher_suites = vec![
        cipher_suite::TLS13_AES_128_GCM_SHA256,
        cipher_suite::TLS13_AES_256_GCM_SHA384,
        cipher_suite::TLS13_CHACHA20_POLY1305_SHA256,
        cipher_suite::TLS_ECDHE_ECDSA_WITH_AES_128_GCM_SHA256,
        cipher_suite::TLS_ECDHE_RSA_WITH_AES_128_GCM_SHA256,
        cipher_suite::TLS_ECDHE_ECDSA_WITH_AES_256_GCM_SHA384,
        cipher_suite::TLS_ECDHE_RSA_WITH_AES_256_GCM_SHA384,
        cipher_suite::TLS_ECDHE_ECDSA_WITH_CHACHA20_POLY1305_SHA256,
        cipher_suite::TLS_ECDHE_RSA_WITH_CHACHA20_POLY1305_SHA256,
    ];
    // rustls deprecates ring for its lack of post-quantum key exchange, as the manual says.
    #[allow(deprecated)]
    let ring = rustls::crypto::ring::default_provider();
    Arc::new(CryptoProvider { cipher_suites, ..ring })
}

pub(super) fn identity(texts: &[Vec<u8>]) -> Result<Arc<CertifiedKey>, String> {
    let chain = sections("the identity's certificate", &texts[0])?;
    let mut keys: Vec<PrivateKeyDer<'_>> =
        sections("the identity's unencrypted private key", &texts[1])?;
    match CertifiedKey::from_der(chain, keys.swap_remove(0), &provider()) {
        Ok(identity) => Ok(Arc::new(identity)),
        Err(rustls::Error::InconsistentKeys(_)) => {
            Err("the identity's private key does not belong to its first certificate".into())
        }
        Err(other) => Err(format!("the identity cannot be used: {other}")),
    }
}

pub(super) fn authorities(texts: &[Vec<u8>]) -> Result<Vec<TrustAnchor<'static>>, String> {
    anchors(sections("a CA certificate", &texts[0])?)
        .ok_or_else(|| "a CA certificate is not valid X.509".into())
}

pub(super) fn native_authorities() -> Result<Vec<TrustAnchor<'static>>, String> {
    let found = rustls_native_certs::load_native_certs();
    anchors(found.certs).ok_or_else(|| {
        let cause = found.errors.first().map(|error| format!(" ({error})")).unwrap_or_default();
        format!(
            "the system has no CA certificates{cause}; install ca-certificates, or set SSL_CERT_FILE"
        )
    })
}

/// None if there is not one. A system's bundle may hold a few that webpki cannot read.
fn anchors(certificates: Vec<CertificateDer<'_>>) -> Option<Vec<TrustAnchor<'static>>> {
    let mut store = RootCertStore::empty();
    store.add_parsable_certificates(certificates);
    (!store.is_empty()).then_some(store.roots)
}

pub(super) fn revocation_lists(
    texts: &[Vec<u8>],
) -> Result<Vec<CertificateRevocationListDer<'static>>, String> {
    let lists: Vec<CertificateRevocationListDer<'_>> = sections("a revocation list", &texts[0])?;
    check_revocation_lists(&lists).map(|()| lists)
}

/// rustls would use only the first list that applies, and so miss what a later one revokes.
pub(super) fn check_revocation_lists(
    lists: &[CertificateRevocationListDer<'_>],
) -> Result<(), String> {
    let mut scopes = HashSet::new();
    for list in lists {
        let list = webpki::OwnedCertRevocationList::from_der(list).map_err(|error| {
            format!("a revocation list is not a complete one of X.509 version 2 ({error:?})")
        })?;
        let list = webpki::CertRevocationList::from(list);
        if !scopes
            .insert((list.issuer().to_vec(), list.issuing_distribution_point().map(Vec::from)))
        {
            return Err("two revocation lists are from one authority; give only its latest".into());
        }
    }
    Ok(())
}

/// All the sections of one kind, of which there must be one at least.
fn sections<T: PemObject>(what: &str, text: &[u8]) -> Result<Vec<T>, String> {
    let (text, ..) = encoding_rs::UTF_8.decode(text);
    // The parser would take the first few bytes of a section for a comment.
    let is_cut = (1..=BEGIN.len()).any(|end| text.ends_with(&format!("\n{}", &BEGIN[..end])));
    match T::pem_slice_iter(tidy(&text).as_bytes()).collect::<Result<Vec<_>, _>>() {
        Ok(found) if found.is_empty() => Err(format!("the text given as {what} has none in PEM")),
        Ok(found) if !is_cut => Ok(found),
        // The parser's own message would quote the text, which may be a key.
        _ => Err(format!("the PEM text given as {what} is damaged")),
    }
}

/// Has each section start a line. The parser silently skips one that follows a byte order mark,
/// an indent, or the end of a file that had no last newline.
fn tidy(text: &str) -> String {
    let text = text.replace('\u{feff}', "").replace("----------BEGIN ", "-----\n-----BEGIN ");
    text.split(['\n', '\r']).flat_map(|line| [line.trim(), "\n"]).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn bundle() -> [String; 2] {
        ["a", "b"].map(|name| rcgen::generate_simple_self_signed([name.into()]).unwrap().cert.pem())
    }

    #[test]
    fn every_certificate_is_found_however_the_bundle_was_saved() {
        let [a, b] = bundle();
        let both = format!("{a}{b}");
        let expected = authorities(&[both.clone().into()]).unwrap();
        assert_eq!(expected.len(), 2);
        let utf16 = format!("\u{feff}{both}").encode_utf16().flat_map(u16::to_le_bytes).collect();
        let texts = [
            format!("\u{feff}{a}\u{feff}{b}"),
            format!("{}{}", a.trim_end(), b.trim_end()),
            format!("{}\u{feff}{b}", a.trim_end()),
            both.replace('\n', "\r\n"),
            both.replace('\n', "\r"),
            both.lines().map(|line| format!("\t  {line} \n")).collect(),
            format!("Bag Attributes\n    name: a\n{a}\n# b\n-----\n{b}-----\n"),
            a.lines().map(|line| format!("# {line}\n")).chain([both.clone()]).collect(),
        ];
        for text in texts.map(String::into_bytes).into_iter().chain([utf16]) {
            assert_eq!(
                authorities(std::slice::from_ref(&text)).as_ref(),
                Ok(&expected),
                "{}",
                text.escape_ascii()
            );
        }
    }

    #[test]
    fn a_bundle_that_ends_within_a_certificate_is_damaged() {
        let [a, b] = bundle();
        for end in 1..b.trim_end().len() {
            let outcome = authorities(&[format!("{a}{}", &b[..end]).into()]);
            assert!(outcome.is_err_and(|cause| cause.contains("damaged")), "{end}");
        }
    }
}

//! Certificates that are made afresh for each test, so that no key is kept in the repository.

use rcgen::{
    BasicConstraints, CertificateParams, CertificateRevocationListParams, CertifiedIssuer, DnType,
    IsCa, KeyIdMethod, KeyPair, RevokedCertParams, SanType,
};
use serde::{Deserialize, Serialize};
use weir_rpc::{Certificate, ClientTlsConfig, Identity, ServerTlsConfig};

/// The name in a server's certificate, whatever its address.
pub const SERVER_NAME: &str = "server.test";

/// A certificate and its key, in PEM.
#[allow(missing_docs)]
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Credentials {
    pub cert: String,
    pub key: String,
    serial: u64,
}

impl Credentials {
    /// The same, as Weir takes it.
    pub fn identity(&self) -> Identity {
        Identity::from_pem(&self.cert, &self.key)
    }
}

/// A server's settings for TLS, in a form that can be sent to its process.
#[allow(missing_docs)]
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ServerTls {
    pub credentials: Credentials,
    pub client_ca_root: Option<String>,
    pub client_auth_optional: bool,
    pub unencrypted_on: Option<String>,
}

impl ServerTls {
    /// The same, as Weir takes it.
    pub fn config(&self) -> ServerTlsConfig {
        let mut config = ServerTlsConfig::new().identity(self.credentials.identity());
        if let Some(root) = &self.client_ca_root {
            config = config.client_ca_root(Certificate::from_pem(root));
        }
        if let Some(link) = &self.unencrypted_on {
            config = config.unencrypted_on(link.parse().unwrap());
        }
        config.client_auth_optional(self.client_auth_optional)
    }
}

/// A certificate authority.
#[derive(Debug)]
pub struct Authority(CertifiedIssuer<'static, KeyPair>);

impl Authority {
    /// Makes one with a new key.
    pub fn new(name: &str) -> Self {
        Self(
            CertifiedIssuer::self_signed(Self::params(name), KeyPair::generate().unwrap()).unwrap(),
        )
    }

    /// Makes an intermediate one, which this one has signed.
    pub fn delegate(&self, name: &str) -> Self {
        let key = KeyPair::generate().unwrap();
        Self(CertifiedIssuer::signed_by(Self::params(name), key, &self.0).unwrap())
    }

    fn params(name: &str) -> CertificateParams {
        let mut params = CertificateParams::default();
        params.distinguished_name.push(DnType::CommonName, name);
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        params
    }

    /// Its own certificate.
    pub fn pem(&self) -> String {
        self.0.pem()
    }

    /// Signs a certificate for a DNS name or an IP address, and for `spiffe://test/` and that name.
    pub fn issue(&self, name: &str) -> Credentials {
        self.issue_for_years(name, 2000, 4000)
    }

    /// The same, valid from the start of one year to the start of another.
    pub fn issue_for_years(&self, name: &str, first: i32, end: i32) -> Credentials {
        let mut params = CertificateParams::new([name.into()]).unwrap();
        let uri = format!("spiffe://test/{name}").try_into().unwrap();
        params.subject_alt_names.push(SanType::URI(uri));
        params.not_before = rcgen::date_time_ymd(first, 1, 1);
        params.not_after = rcgen::date_time_ymd(end, 1, 1);
        let serial = fastrand::u64(..);
        params.serial_number = Some(serial.into());
        let key = KeyPair::generate().unwrap();
        let cert = params.signed_by(&key, &self.0).unwrap().pem();
        Credentials { cert, key: key.serialize_pem(), serial }
    }

    /// A revocation list in PEM, whose next update is due at the start of the year `due`.
    pub fn revoke(&self, revoked: &[&Credentials], due: i32) -> String {
        let this_update = rcgen::date_time_ymd(1990, 1, 1);
        let entry = |credentials: &&Credentials| RevokedCertParams {
            serial_number: credentials.serial.into(),
            revocation_time: this_update,
            reason_code: None,
            invalidity_date: None,
        };
        let params = CertificateRevocationListParams {
            this_update,
            next_update: rcgen::date_time_ymd(due, 1, 1),
            crl_number: 1.into(),
            issuing_distribution_point: None,
            revoked_certs: revoked.iter().map(entry).collect(),
            key_identifier_method: KeyIdMethod::Sha256,
        };
        params.signed_by(&self.0).unwrap().pem().unwrap()
    }

    /// For a server that admits only the clients that this authority has signed.
    pub fn server(&self) -> ServerTls {
        ServerTls {
            credentials: self.issue(SERVER_NAME),
            client_ca_root: Some(self.pem()),
            client_auth_optional: false,
            unencrypted_on: None,
        }
    }

    /// For a client that trusts such a server, and has no certificate.
    pub fn anonymous(&self) -> ClientTlsConfig {
        let authority = Certificate::from_pem(self.pem());
        ClientTlsConfig::new().ca_certificate(authority).domain_name(SERVER_NAME)
    }

    /// For a client that such a server admits.
    pub fn client(&self, name: &str) -> ClientTlsConfig {
        self.anonymous().identity(self.issue(name).identity())
    }
}

//! The settings for TLS, under the names that tonic has for them.

use std::fmt;

use crate::LinkKind;

/// One or more X.509 certificates.
#[derive(Clone, PartialEq, Eq)]
pub struct Certificate {
    pub(super) pem: Vec<u8>,
}

impl Certificate {
    /// Takes PEM text, which `tls_config` checks.
    pub fn from_pem(pem: impl AsRef<[u8]>) -> Self {
        Self { pem: pem.as_ref().into() }
    }
}

impl fmt::Debug for Certificate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Certificate").finish_non_exhaustive()
    }
}

/// A certificate, followed by any intermediate ones, and its private key.
#[derive(Clone)]
pub struct Identity {
    pub(super) chain: Certificate,
    pub(super) key: Vec<u8>,
}

impl Identity {
    /// Takes PEM texts, which `tls_config` checks. The key is PKCS #8, PKCS #1 or SEC1, with no
    /// password.
    pub fn from_pem(cert: impl AsRef<[u8]>, key: impl AsRef<[u8]>) -> Self {
        Self { chain: Certificate::from_pem(cert), key: key.as_ref().into() }
    }
}

impl fmt::Debug for Identity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Identity").finish_non_exhaustive()
    }
}

/// A channel's settings for TLS. See [`tls_config`](crate::ChannelBuilder::tls_config).
///
/// ```
/// use weir_rpc::{Certificate, Channel, ClientTlsConfig};
///
/// # async fn example() -> Result<(), Box<dyn std::error::Error>> {
/// let tls = ClientTlsConfig::new().ca_certificate(Certificate::from_pem(std::fs::read("ca.pem")?));
/// let channel = Channel::builder("https://storage-7:50051").tls_config(tls)?.connect().await?;
/// # Ok(()) }
/// ```
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct ClientTlsConfig {
    pub(super) domain_name: Option<String>,
    pub(super) authorities: Vec<Certificate>,
    pub(super) identity: Option<Identity>,
    pub(super) unencrypted: Vec<LinkKind>,
}

impl ClientTlsConfig {
    /// Starts settings that trust nobody.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets the name that the server's certificate must have. The default is the address's host.
    pub fn domain_name(mut self, domain_name: impl Into<String>) -> Self {
        self.domain_name = Some(domain_name.into());
        self
    }

    /// Trusts the servers that this authority has signed. At least one is required.
    pub fn ca_certificate(self, ca_certificate: Certificate) -> Self {
        self.ca_certificates([ca_certificate])
    }

    /// Trusts the servers that any of these authorities has signed.
    pub fn ca_certificates(
        mut self,
        ca_certificates: impl IntoIterator<Item = Certificate>,
    ) -> Self {
        self.authorities.extend(ca_certificates);
        self
    }

    /// Sets what to show to a server that asks for the client's certificate.
    pub fn identity(mut self, identity: Identity) -> Self {
        self.identity = Some(identity);
        self
    }

    /// Leaves the packets on `link` **neither encrypted nor authenticated**, if the server has
    /// [said the same](ServerTlsConfig::unencrypted_on). The handshake still checks certificates.
    /// Call it once for each link that you trust.
    pub fn unencrypted_on(mut self, link: LinkKind) -> Self {
        self.unencrypted.push(link);
        self
    }
}

/// A server's settings for TLS. See [`tls_config`](crate::ServerBuilder::tls_config).
///
/// ```
/// use weir_rpc::{Identity, Server, ServerTlsConfig};
///
/// # async fn example() -> Result<(), Box<dyn std::error::Error>> {
/// let identity = Identity::from_pem(std::fs::read("server.pem")?, std::fs::read("server.key")?);
/// let builder = Server::builder().tls_config(ServerTlsConfig::new().identity(identity))?;
/// builder.bind("0.0.0.0:50051").await?.serve().await?;
/// # Ok(()) }
/// ```
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct ServerTlsConfig {
    pub(super) identity: Option<Identity>,
    pub(super) client_authority: Option<Certificate>,
    pub(super) client_auth_optional: bool,
    pub(super) unencrypted: Vec<LinkKind>,
}

impl ServerTlsConfig {
    /// Starts settings that have no identity, and ask for none.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets what to show to clients. It is required.
    pub fn identity(mut self, identity: Identity) -> Self {
        self.identity = Some(identity);
        self
    }

    /// Requires of each client a certificate that one of the authorities in `cert` has signed.
    pub fn client_ca_root(mut self, cert: Certificate) -> Self {
        self.client_authority = Some(cert);
        self
    }

    /// Also admits clients that show no certificate. A wrong one is still refused.
    pub fn client_auth_optional(mut self, optional: bool) -> Self {
        self.client_auth_optional = optional;
        self
    }

    /// Leaves the packets on `link` **neither encrypted nor authenticated**, for clients that have
    /// [said the same](ClientTlsConfig::unencrypted_on). The handshake still checks certificates.
    /// Call it once for each link that you trust.
    pub fn unencrypted_on(mut self, link: LinkKind) -> Self {
        self.unencrypted.push(link);
        self
    }
}

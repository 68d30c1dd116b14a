# shellcheck shell=bash
# The lab's head: etcd, the API server, its controllers, the scheduler and DNS.

make_credentials() {
  local pki=$LAB/pki request=(openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 30)
  local signed=(-CA "$pki/ca.crt" -CAkey "$pki/ca.key" -addext basicConstraints=CA:FALSE)
  mkdir "$pki"
  "${request[@]}" -subj /CN=lab -keyout "$pki/ca.key" -out "$pki/ca.crt"
  "${request[@]}" "${signed[@]}" -subj /O=system:masters/CN=admin -keyout "$pki/admin.key" -out "$pki/admin.crt"
  "${request[@]}" "${signed[@]}" -subj /CN=kube-apiserver -keyout "$pki/server.key" -out "$pki/server.crt" \
    -addext "subjectAltName=IP:$HEAD_IP,IP:10.79.0.1,DNS:kubernetes.default.svc"
  openssl genrsa -out "$pki/tokens.key" 2048
  kubectl config set-cluster lab --server "https://$HEAD_IP:6443" --certificate-authority "$pki/ca.crt" --embed-certs
  kubectl config set-credentials admin --client-certificate "$pki/admin.crt" --client-key "$pki/admin.key" --embed-certs
  kubectl config set-context lab --cluster lab --user admin
  kubectl config use-context lab
} >"$LAB/head/credentials.log" 2>&1

run_head() {
  local pki=$LAB/pki
  cd "$LAB/head" || exit
  # The tests count the control plane's writes in audit.log.
  cat >audit.yaml <<END
apiVersion: audit.k8s.io/v1
kind: Policy
omitStages: [RequestReceived]
rules:
  - level: Metadata
    users: ["system:serviceaccount:modelcache:modelcache"]
    verbs: [create, update, patch, delete, deletecollection]
END
  cat >Corefile <<END
.:53 {
  bind $HEAD_IP
  kubernetes cluster.local in-addr.arpa {
    kubeconfig $KUBECONFIG lab
    ttl 2
  }
}
END
  # etcd's data is in memory. On a disk that another lab fills with images, its syncs could outlast a Lease.
  mkdir etcd
  mount -t tmpfs -o mode=700 tmpfs etcd
  etcd --data-dir etcd --listen-client-urls http://127.0.0.1:2379 --advertise-client-urls http://127.0.0.1:2379 \
    --quota-backend-bytes 8000000000 >etcd.log 2>&1 &
  kube-apiserver --etcd-servers http://127.0.0.1:2379 --advertise-address "$HEAD_IP" --bind-address "$HEAD_IP" \
    --tls-cert-file "$pki/server.crt" --tls-private-key-file "$pki/server.key" --client-ca-file "$pki/ca.crt" \
    --kubelet-client-certificate "$pki/admin.crt" --kubelet-client-key "$pki/admin.key" \
    --kubelet-preferred-address-types InternalIP --service-cluster-ip-range 10.79.0.0/24 \
    --service-account-key-file "$pki/tokens.key" --service-account-signing-key-file "$pki/tokens.key" \
    --service-account-issuer https://kubernetes.default.svc.cluster.local --authorization-mode Node,RBAC \
    --enable-admission-plugins OwnerReferencesPermissionEnforcement --allow-privileged --enable-aggregator-routing \
    --audit-policy-file audit.yaml --audit-log-path audit.log >apiserver.log 2>&1 &
  await "the API server" kubectl get --raw /readyz
  kube-controller-manager --kubeconfig "$KUBECONFIG" --leader-elect=false --secure-port 0 \
    --root-ca-file "$pki/ca.crt" --service-account-private-key-file "$pki/tokens.key" \
    --controllers "${CONTROLLERS:-*}" --node-monitor-grace-period 25s --flex-volume-plugin-dir "$PWD/flex" >controller-manager.log 2>&1 &
  kube-scheduler --kubeconfig "$KUBECONFIG" --leader-elect=false --secure-port 0 >scheduler.log 2>&1 &
  coredns -conf Corefile >coredns.log 2>&1 &
  wait
}

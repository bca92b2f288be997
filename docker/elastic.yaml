# An elastic job on preemptible pods, for Kubernetes 1.29 or later. It needs a secret called gangline,
# and an image of yours whose train.py uses gangline.elastic.run; docs/deployment.md has the commands.
apiVersion: v1
kind: Service
metadata:
  name: gangline
spec:
  selector:
    app: gangline
  ports:
    - port: 29470
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: gangline
spec:
  replicas: 1
  strategy:
    type: Recreate # two coordinators at once would each get some of the members
  selector:
    matchLabels:
      app: gangline
  template:
    metadata:
      labels:
        app: gangline
    spec:
      enableServiceLinks: false # those variables would begin with GANGLINE_, like its settings
      securityContext:
        runAsNonRoot: true
      containers:
        - name: coordinator
          image: gangline:0.2.0
          env:
            - name: GANGLINE_TOKEN
              valueFrom:
                secretKeyRef: { name: gangline, key: token }
            - name: GANGLINE_SERVE_LOG_FORMAT
              value: json
          readinessProbe:
            httpGet: { path: /healthz, port: 29470 }
            periodSeconds: 1
---
apiVersion: batch/v1
kind: Job
metadata:
  name: elastic-train
spec:
  # With no `completions`, lost pods are replaced until one succeeds, which is when training is done.
  parallelism: 4
  backoffLimit: 8
  podFailurePolicy:
    rules: # a pod that was taken away is no failure of the job
      - action: Ignore
        onPodConditions:
          - type: DisruptionTarget
      - action: Ignore
        onExitCodes: { operator: In, values: [143] } # a launcher that has been drained
  template:
    spec:
      # Add the node selector and the tolerations of your preemptible nodes here.
      restartPolicy: Never
      terminationGracePeriodSeconds: 30
      enableServiceLinks: false
      containers:
        - name: worker
          image: my-training-image
          command: [gangline, run, -n, "1", --size, "4", --min-size, "2", --preemptible]
          args: [--address, "gangline:29470", --group, $(RUN), train.py]
          env:
            - name: RUN
              valueFrom:
                fieldRef:
                  fieldPath: metadata.labels['batch.kubernetes.io/controller-uid']
            - name: GANGLINE_TOKEN
              valueFrom:
                secretKeyRef: { name: gangline, key: token }

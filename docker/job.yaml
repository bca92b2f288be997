# An indexed job, for Kubernetes 1.29 or later. It needs a secret called gangline; docs/deployment.md
# has the commands.
# All pods of a job are alike, so each has the sidecar. The workers use that of pod 0.
apiVersion: v1
kind: Service
metadata:
  name: train
spec:
  clusterIP: None # gives each pod a name, such as train-0.train
  publishNotReadyAddresses: true
  selector:
    batch.kubernetes.io/job-name: train
---
apiVersion: batch/v1
kind: Job
metadata:
  name: train
spec:
  completionMode: Indexed # sets JOB_COMPLETION_INDEX, which becomes the rank
  completions: 4
  parallelism: 4
  # This counts the restarts of all pods together, and one failure restarts every worker. So it is
  # the pods times the failures that end the job.
  backoffLimit: 40
  template:
    spec:
      subdomain: train
      restartPolicy: OnFailure
      securityContext:
        runAsNonRoot: true
      initContainers:
        - name: coordinator
          image: gangline:0.2.0
          restartPolicy: Always # which makes it a sidecar
          env:
            - name: GANGLINE_TOKEN
              valueFrom:
                secretKeyRef: { name: gangline, key: token }
            - name: GANGLINE_SERVE_LOG_FORMAT
              value: json
          startupProbe:
            httpGet: { path: /healthz, port: 29470 }
            periodSeconds: 1
            failureThreshold: 30
      containers:
        - name: worker
          image: gangline:0.2.0
          command: [python, /opt/gangline/worker.py]
          env:
            - name: GANGLINE_ADDRESS
              value: train-0.train:29470
            - name: GANGLINE_SIZE
              value: "4"
            - name: GANGLINE_JOB
              valueFrom:
                fieldRef:
                  fieldPath: metadata.labels['batch.kubernetes.io/controller-uid']
            - name: GANGLINE_TOKEN
              valueFrom:
                secretKeyRef: { name: gangline, key: token }

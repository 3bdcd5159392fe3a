# Alert rules for Turnwright. List this file under `rule_files`, and scrape /metrics as the job `turnwright`.
# The thresholds are starting points. Each ratio needs 10 events, so that one request cannot raise an alert.
groups:
  - name: turnwright
    rules:
      - alert: TurnwrightDown
        expr: up{job="turnwright"} == 0
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} does not answer /metrics."

      - alert: TurnwrightEngineFailing
        expr: >-
          sum by (model) (increase(turnwright_turns_total{outcome=~"engine_.*"}[10m]))
          / (sum by (model) (increase(turnwright_turns_total[10m])) >= 10) > 0.05
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: "The engine fails {{ $value | humanizePercentage }} of the turns of {{ $labels.model }}."
          description: It is unavailable, overloaded or slow. Read its log.

      - alert: TurnwrightServerErrors
        expr: >-
          sum by (model) (increase(turnwright_requests_total{status=~"5.."}[10m]))
          / (sum by (model) (increase(turnwright_requests_total[10m])) >= 10) > 0.05
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: "{{ $value | humanizePercentage }} of the requests for {{ $labels.model }} get a 5xx."

      - alert: TurnwrightInvalidOutput
        expr: >-
          sum by (model) (increase(turnwright_turns_total{outcome=~"invalid_tool_call|invalid_response_format"}[30m]))
          / (sum by (model) (increase(turnwright_turns_total[30m])) >= 10) > 0.02
        for: 30m
        labels: { severity: warning }
        annotations:
          summary: "No attempt is valid in {{ $value | humanizePercentage }} of the turns of {{ $labels.model }}."
          description: Open a failed turn in /inspector, and run `turnwright doctor` on the engine.

      - alert: TurnwrightFrequentResumes
        # Enforcing a thinking budget or a required call is not an error of the model.
        expr: >-
          sum by (model) (increase(turnwright_faults_total{action="resumed"}[30m]))
          / (sum by (model) (increase(turnwright_turns_total[30m])) >= 10) > 0.2
        for: 30m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.model }} needs {{ $value | humanize }} resumes per turn."
          description: Check the quantization, the sampling parameters and the chat template.

      - alert: TurnwrightPrefixBreaks
        expr: >-
          sum by (model) (increase(turnwright_prefix_breaks_total[30m]))
          / (sum by (model) (increase(turnwright_prefix_breaks_total[30m])
          + increase(turnwright_prefix_extensions_total[30m])) >= 10) > 0.5
        for: 30m
        labels: { severity: warning }
        annotations:
          summary: "{{ $value | humanizePercentage }} of the prompts for {{ $labels.model }} miss the prefix cache."
          description: /inspector shows the first difference from each conversation's previous prompt.

      - alert: TurnwrightRejectingLoad
        expr: sum(increase(turnwright_requests_total{status="429"}[10m])) >= 10
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: Requests get 429 from --max-requests, --max-body-memory or an overloaded engine.

      - alert: TurnwrightStoreUnavailable
        expr: >-
          sum(increase(turnwright_store_reads_total{outcome="unavailable"}[5m])) > 0
          or sum(increase(turnwright_store_writes_total{outcome="unavailable"}[5m])) > 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: The store is unavailable, so reasoning is not restored and responses are not stored.
